"""The one thread that uses the device. Each turn does a little of each kind of work."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator

import lapilli as lp
from lapilli.models.generation.choosing import Wish
from lapilli.models.generation.generator import batch_of
from lapilli.serve.errors import RequestError, explained
from lapilli.serve.jobs import Embed, Generate, Progress
from lapilli.serve.models import Source

_TEXTS_IN_A_TURN = 32
_SECONDS_BETWEEN_LOADS = 5.0
_log = logging.getLogger("lapilli.serve")


class Worker:
    """Other threads may tokenize with `models`, also while those are being replaced."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.trouble: str | None = None  # why there is no device
        self._waiting: deque[Generate] = deque()
        self._embeds: deque[Embed] = deque()
        self._joining: tuple[Generate, Iterator[None]] | None = None
        self._running: dict[Wish, Generate] = {}
        self._woken, self._ending = threading.Event(), threading.Event()
        self._load()
        self._thread = threading.Thread(target=self._work, name="lapilli-serve", daemon=True)
        self._thread.start()

    def submit(self, jobs: Iterable[Generate | Embed]) -> None:
        for job in jobs:
            if isinstance(job, Generate):
                self._waiting.append(job)
            else:
                self._embeds.append(job)
        self._woken.set()

    def counts(self) -> dict[str, int]:
        """Sequences that share the steps, and jobs that do not yet."""
        waiting = len(self._waiting) + len(self._embeds) + (self._joining is not None)
        return {"running": len(self._running), "waiting": waiting}

    def close(self) -> None:
        self._ending.set()
        self._woken.set()
        self._thread.join()
        self.models.engine.close()

    def _load(self) -> None:
        self.models = self.source.load()
        if self.models.generator is not None:
            self._batch = batch_of(self.models.generator, self.source.parallel)

    def _work(self) -> None:
        while not self._ending.is_set():
            if not (self._running or self._joining or self._waiting or self._embeds):
                self._woken.wait()
                self._woken.clear()
                continue
            try:
                self._turn()
            except Exception as error:
                self._recover(error)

    def _turn(self) -> None:
        for wish in [wish for wish, job in self._running.items() if job.mailbox.closed]:
            self._leave(wish)
        for job in [job for job in self._waiting.copy() if job.mailbox.closed]:
            self._waiting.remove(job)
        if self._joining or self._waiting:
            self._admit()
        if self._running:
            self._step()
        if self._embeds:
            self._embed()

    def _admit(self) -> None:
        """One chunk of one prompt."""
        if self._joining is None:
            if not self._batch.has_room:
                return
            job = self._waiting.popleft()
            self._joining = job, self._batch.joining(job.wish)
        job, chunks = self._joining
        generator = self.models.generator
        assert generator is not None
        if len(job.wish.answer.prompt) + job.wish.answer.most > generator.context:
            job.mailbox.post(
                RequestError(503, "the model was loaded again, with a shorter context")
            )
            job.mailbox.closed = True
        if job.mailbox.closed:
            self._joining = None
        elif next(chunks, True):
            self._joining, self._running[job.wish] = None, job
        else:
            self.models.engine.synchronize()  # or a client that hangs up would leave work queued

    def _step(self) -> None:
        for wish in [wish for wish in self._running if wish.answer.constraint]:
            try:
                self._batch.constrain(wish)
            except lp.LimitError as error:
                self._fail(wish, error)
        members = list(self._batch.members)
        for wish, chosen in zip(members, self._batch.step() if members else (), strict=True):
            job, answer = self._running[wish], wish.answer
            count = len(answer.tokens)
            try:
                text = answer.take(chosen.token)
            except lp.LimitError as error:
                self._fail(wish, error)
                continue
            kept = chosen if len(answer.tokens) > count else None
            job.mailbox.post(Progress(job.choice, text, kept, answer.finish_reason))
            if answer.finish_reason:
                self._leave(wish)

    def _leave(self, wish: Wish) -> None:
        self._batch.leave(wish)
        del self._running[wish]

    def _fail(self, wish: Wish, error: Exception) -> None:
        self._running[wish].mailbox.post(explained(error))
        self._leave(wish)

    def _embed(self) -> None:
        job, encoder = self._embeds[0], self.models.encoder
        assert encoder is not None
        if not job.mailbox.closed:
            try:
                vectors = encoder.encode(
                    job.texts[len(job.vectors) :][:_TEXTS_IN_A_TURN],
                    progress=False,
                    truncate_dim=job.dimensions,
                    normalize_embeddings=job.dimensions is not None,
                )
            except lp.CheckError as error:  # a vector that is not finite fails only its request
                self._embeds.popleft().mailbox.post(explained(error))
                return
            job.vectors += list(vectors)
        self._embeds.popleft()
        if len(job.vectors) == len(job.texts):
            job.mailbox.post(job.vectors)
        elif not job.mailbox.closed:
            self._embeds.append(job)

    def _recover(self, error: Exception) -> None:
        """Whatever had begun fails. What only waits is kept, for the same device or a new one."""
        lost = isinstance(error, lp.DeviceError) and not isinstance(error, lp.OutOfMemoryError)
        _log.error("%s", error, exc_info=not isinstance(error, lp.LapilliError))
        self.trouble = f"the model is being loaded again: {error}" if lost else None
        begun: list[Generate | Embed] = [*self._running.values(), *_drained(self._embeds)]
        begun += self._joining[:1] if self._joining else ()
        self._running, self._joining = {}, None
        status = 503 if isinstance(error, lp.DeviceError) else 500
        for job in begun:
            job.mailbox.post(RequestError(status, str(error)))
        if lost:
            self._reload()
        elif self.models.generator is not None:
            self._batch.clear()

    def _reload(self) -> None:
        while not self._ending.is_set():
            try:
                self.models.engine.close()
                self._load()
            except Exception as error:
                self.trouble = f"the model cannot be loaded again yet: {error}"
                _log.error("%s", self.trouble)
                for job in [*_drained(self._waiting), *_drained(self._embeds)]:
                    job.mailbox.post(RequestError(503, self.trouble))
                self._ending.wait(_SECONDS_BETWEEN_LOADS)
            else:
                self.trouble = None
                _log.info("the model is loaded again")
                return


def _drained(jobs: deque[Generate] | deque[Embed]) -> list[Generate | Embed]:
    return [jobs.popleft() for _ in range(len(jobs))]
