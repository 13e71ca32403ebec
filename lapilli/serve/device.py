"""The one thread that uses the device. It steps the scheduler, and encodes between the steps."""

import logging
import threading
from collections import deque
from dataclasses import replace
from typing import TypeVar

import lapilli as lp
from lapilli.generate.sequence import Group
from lapilli.serve.errors import RequestError
from lapilli.serve.jobs import Encode, Generate
from lapilli.serve.models import Source

_TEXTS_PER_STEP = 32
_SECONDS_BETWEEN_LOADS = 5.0
_log = logging.getLogger("lapilli.serve")
Job = TypeVar("Job")


class DeviceThread:
    """Other threads may tokenize with `models`, also while those are being loaded again."""

    def __init__(self, source: Source) -> None:
        self.source, self.models = source, source.load()
        self.is_reloading = False
        self._arrived: deque[Generate] = deque()
        self._groups: dict[Generate, Group] = {}  # until their mailboxes close
        self._encodes: deque[Encode] = deque()
        self._woken, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="lapilli-serve", daemon=True)
        self._thread.start()

    def submit(self, job: Generate | Encode) -> None:
        job.mailbox.notify = self._woken.set
        if isinstance(job, Generate):
            self._arrived.append(job)
        else:
            self._encodes.append(job)
        self._woken.set()

    def counts(self) -> dict[str, int]:
        """Count the sequences that share the steps, and the work that does not yet."""
        generator = self.models.generator
        running, waiting = generator.scheduler.counts() if generator else (0, 0)
        waiting += sum(len(job.requests) for job in self._arrived.copy()) + len(self._encodes)
        return {"running": running, "waiting": waiting}

    def close(self) -> None:
        self._ending.set()
        self._woken.set()
        self._thread.join()
        self.models.close()

    def _run(self) -> None:
        while not self._ending.is_set():
            self._woken.clear()
            try:
                generated, encoded = self._generate(), self._encode()
            except Exception as error:
                self._recover(error)
                continue
            if not (generated or encoded or self._ending.is_set()):
                self._woken.wait()

    def _generate(self) -> bool:
        """Take one step of the scheduler, if it has work, and return whether it had."""
        if self.models.generator is None:
            return False
        scheduler = self.models.generator.scheduler
        for job in _drained(self._arrived):
            requests = [replace(each, speculate=self.source.speculate) for each in job.requests]
            try:
                self._groups[job] = scheduler.submit(requests, job.mailbox.post)
            except lp.LimitError as error:
                message = f"the model was loaded again, with a shorter context: {error}"
                job.mailbox.post(RequestError(503, message))
        for job, group in list(self._groups.items()):
            group.paused = job.mailbox.is_full
            if job.mailbox.closed:
                self._groups.pop(job).cancel()
        if not scheduler.has_work:
            return False
        scheduler.step()
        return True

    def _encode(self) -> bool:
        """Encode a few texts of the job whose turn it is, and return whether there was one."""
        if not self._encodes:
            return False
        job = self._encodes[0]
        if not job.mailbox.closed:
            texts = job.texts[len(job.results) :][:_TEXTS_PER_STEP]
            try:
                job.results.extend(job.compute(self.models, texts))
            except lp.CheckError as error:  # a result that is not finite fails only its request
                self._encodes.popleft().mailbox.post(RequestError(500, str(error)))
                return True
        self._encodes.popleft()
        if len(job.results) == len(job.texts):
            job.mailbox.post(job.results)
        elif not job.mailbox.closed:
            self._encodes.append(job)
        return True

    def _recover(self, error: Exception) -> None:
        """Fail whatever had begun. What only waits is kept, for the same device or a new one."""
        lost = isinstance(error, lp.DeviceError) and not isinstance(error, lp.OutOfMemoryError)
        message = self.source.spell(str(error))
        _log.error("%s", message, exc_info=not isinstance(error, lp.LapilliError))
        self.is_reloading = lost
        failure = RequestError(503 if isinstance(error, lp.DeviceError) else 500, message)
        for encoding in _drained(self._encodes):
            encoding.mailbox.post(failure)
        if self.models.generator is not None:
            self.models.generator.scheduler.fail_begun(failure)
        if lost:
            waiting = [job for job, group in self._groups.items() if not group.begun]
            self._arrived.extendleft(reversed(waiting))
            while self._groups:
                self._groups.popitem()[1].cancel()
            self._reload()

    def _reload(self) -> None:
        while not self._ending.is_set():
            try:
                self.models.close()
                self.models = self.source.load()
            except Exception as error:
                message = f"the model cannot be loaded again yet: {self.source.spell(str(error))}"
                _log.error("%s", message)
                for mailbox in [job.mailbox for job in _drained(self._arrived)]:
                    mailbox.post(RequestError(503, message))
                for encoding in _drained(self._encodes):
                    encoding.mailbox.post(RequestError(503, message))
                self._ending.wait(_SECONDS_BETWEEN_LOADS)
            else:
                self.is_reloading = False
                _log.info("the model is loaded again")
                return


def _drained(jobs: deque[Job]) -> list[Job]:
    return [jobs.popleft() for _ in range(len(jobs))]
