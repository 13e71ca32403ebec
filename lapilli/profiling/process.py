"""The profile of this process, which it saves in the folder that LAPILLI_PROFILE names."""

import json
import multiprocessing.util
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from lapilli.base import settings
from lapilli.base.files import replacing
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.runtime.monitor import OnCall, Recording
from lapilli.profiling import traps
from lapilli.profiling.counts import (
    Advice,
    DeviceUse,
    Line,
    Profile,
    add_counts,
    add_fields,
    merged,
)
from lapilli.profiling.evidence import Evidence
from lapilli.profiling.sites import Place, Site, current_site, place_of
from lapilli.profiling.trackers import SiteTracker

_SAVE_SECONDS = 1.0  # so that a process that is killed leaves most of its profile
# A worker may spend this long on saving after its reads, and this share of its time beyond that.
_WORKER_SAVE_SECONDS, _WORKER_SAVE_SHARE = 0.25, 0.05
_MADE_ANEW = "the captured function is a new one"


class _Saved(msgspec.Struct):
    """The file of one process. Advice that rests on counts is given once all files are added up."""

    profile: Profile
    evidence: list[tuple[Site, Evidence]]
    rebuilt_pipelines: int
    weights_change_unseen: bool


class ProcessProfile:
    """The counts of all engines and threads. Whoever changes them holds `lock`."""

    def __init__(self, folder: Path) -> None:
        self.lock = threading.RLock()
        self.devices: dict[tuple[str, str], DeviceUse] = {}
        self.trackers: dict[Site, SiteTracker] = defaultdict(SiteTracker)
        self.rebuilt_pipelines = 0
        self.advice: dict[str, Advice] = {}  # on the engines, by trap
        self._lines: dict[Place, Line] = {}
        self._weights_change_unseen = False
        self._file = folder / f"{uuid.uuid4().hex}.json"
        self._started_at = self._saved_at = time.monotonic()
        self._seconds_saving = 0.0

    def line(self, place: Place) -> Line:
        if place not in self._lines:
            self._lines[place] = Line(*place)
        return self._lines[place]

    def note_recording(self, recording: Recording) -> OnCall:
        site, function, hashed = current_site(), recording.function, recording.hashed
        with self.lock:
            line = self.line(site.place)
            line.captures += 1
            is_anew = self.trackers[site].calls_of(function).note_recording(recording)
            if is_anew or recording.cause.kind != "first":
                again = line.recapture(function, _MADE_ANEW if is_anew else recording.cause.reason)
                again.count += 1
                again.seconds += recording.seconds

        def on_call(copied: Mapping[int, int] | None) -> None:
            with self.lock:
                self.trackers[current_site()].calls_of(function).note_call(copied, hashed)

        return on_call

    def note_graph_break(self, stack: Sequence[str], reason: str) -> None:
        """A compiled graph has run up to a break. `stack` leads there, from the outermost line."""
        site = current_site()
        place = next(filter(None, map(place_of, reversed(stack))), site.place)
        with self.lock:
            breaks = self.trackers[Site(place, site.via)].evidence.graph_breaks
            add_counts(breaks, {reason.strip().split("\n")[0]: 1})

    def note_weight_check(self, nbytes: int, *, found_change: bool) -> None:
        """A compiled graph has hashed its weights. `nbytes` is 0 unless this was inference."""
        with self.lock:
            self._weights_change_unseen |= found_change
            if nbytes:
                self.trackers[current_site()].evidence.weight_checks.add(nbytes)

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()

    def save_after_read(self) -> None:
        """A pool may kill a worker as soon as it has its results, so a worker saves early."""
        allowed = _WORKER_SAVE_SECONDS + _WORKER_SAVE_SHARE * (time.monotonic() - self._started_at)
        if multiprocessing.parent_process() is not None and self._seconds_saving < allowed:
            self.save()
        else:
            self.save_if_due()

    def save(self) -> None:
        with self.lock:
            self._saved_at = time.monotonic()
            profile = Profile(
                [*self.devices.values()], [*self._lines.values()], [*self.advice.values()]
            )
            evidence = [(site, t.evidence_with_uploads()) for site, t in [*self.trackers.items()]]
            saved = _Saved(profile, evidence, self.rebuilt_pipelines, self._weights_change_unseen)
            # A full disk, or a folder that has gone with the command, must not stop the script.
            with Uninterrupted(), suppress(OSError), replacing(self._file) as file:
                # msgspec would refuse the name of a file that is not UTF-8.
                file.write(json.dumps(msgspec.to_builtins(saved)).encode())
            self._seconds_saving += time.monotonic() - self._saved_at


_profiles: dict[tuple[int, str], ProcessProfile] = {}  # a forked child starts its own


def current() -> ProcessProfile | None:
    """Return this process's profile, or None if it is not being profiled."""
    if (folder := settings.text("PROFILE")) is None:
        return None
    key = os.getpid(), folder
    return _profiles.get(key) or _profiles.setdefault(key, ProcessProfile(Path(folder)))


def at_worker_exit(function: Callable[[], None]) -> None:
    """Call a function when this process ends, if it is a worker of `multiprocessing`.

    A forked worker skips `atexit`, where engines are closed, and runs only that module's own
    finalizers. It drops those as it starts, so one from the import of its script is added again.
    """
    process_id = os.getpid()

    def register(function: Callable[[], None]) -> None:
        if os.getpid() == process_id and multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, function, exitpriority=0)

    register(function)
    multiprocessing.util.register_after_fork(function, register)


def load(folder: Path) -> Profile:
    """Add up what all processes have saved in a folder, and give advice on the sums."""
    files = sorted(folder.glob("*.json"))
    processes = [msgspec.convert(json.loads(file.read_bytes()), _Saved) for file in files]
    totals: dict[Site, Evidence] = defaultdict(Evidence)
    for saved in processes:
        for site, evidence in saved.evidence:
            add_fields(totals[site], evidence)
    advice = [each for site, evidence in totals.items() for each in traps.of_line(site, evidence)]
    if any(saved.weights_change_unseen for saved in processes):
        advice = [each for each in advice if each.trap != traps.WEIGHT_CHECK]
    profile = merged(saved.profile for saved in processes)
    profile.advice += traps.of_rebuilding(sum(saved.rebuilt_pipelines for saved in processes))
    profile.advice += sorted(advice, key=lambda each: (each.file, each.line))
    return profile
