"""How far an update of the index has come."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from caem_jax.search.index.encoding import VideoJob

_LONGEST_STEP = 600  # seconds of video. A job whose first step goes further was resumed.


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far an update has come with the files that are new or changed.

    Attributes:
        files_done: How many of them are finished.
        files_total: How many there are.
        seconds_done: The seconds of video that are finished.
        seconds_total: The seconds of video in them all, as their headers state.
        current: The path of the file in flight, or None.
        seconds_left: The wait that remains at the pace so far, or None before there is a pace.
        broken: Why each file that has failed so far cannot be read.
        work: "picture" while frames are encoded, or "closer" in the second half of a first pass. It is "text" while
            subtitles are encoded, and "sound" while it is transcribed.
    """

    files_done: int = 0
    files_total: int = 0
    seconds_done: float = 0.0
    seconds_total: float = 0.0
    current: str | None = None
    seconds_left: float | None = None
    broken: tuple[str, ...] = ()
    work: str = "picture"


class ProgressMeter:
    """Turns the steps of jobs into `Progress`."""

    def __init__(
        self,
        jobs: Sequence[VideoJob],
        on_progress: Callable[[Progress], object],
        broken: dict[str, str],
        work: str = "picture",
    ) -> None:
        self._on_progress = on_progress
        self._broken = broken
        self._reached: dict[VideoJob, float] = {}
        self._finished: set[VideoJob] = set()
        self._paced_seconds = 0.0
        self._began: float | None = None
        self._progress = Progress(files_total=len(jobs), seconds_total=sum(job.seconds for job in jobs), work=work)
        self.report()

    def has_begun(self, job: VideoJob) -> bool:
        return job in self._reached

    def has_finished(self, job: VideoJob) -> bool:
        return job in self._finished

    def advance(self, job: VideoJob, seconds: float, is_over: bool) -> None:
        before = self._reached.get(job, 0.0)
        self._reached[job] = job.seconds if is_over else min(max(seconds, before), job.seconds)
        gained = self._reached[job] - before
        if is_over:
            self._finished.add(job)
        # The pace leaves out loading, compiling, and all that was done before this update.
        is_resumed = not before and seconds > _LONGEST_STEP
        if seconds and self._began is not None and not is_resumed:
            self._paced_seconds += gained
        elif seconds and self._began is None:
            self._began = time.monotonic()
        done = self._progress.seconds_done + gained
        left = None
        if self._began is not None and self._paced_seconds:
            left = max(self._progress.seconds_total - done, 0) * (time.monotonic() - self._began) / self._paced_seconds
        self.report(files_done=len(self._finished), seconds_done=done, current=job.path, seconds_left=left)

    def report(self, **changes: object) -> None:
        broken = tuple(self._broken.values())
        self._progress = dataclasses.replace(self._progress, broken=broken, **changes)  # type: ignore[arg-type]
        self._on_progress(self._progress)
