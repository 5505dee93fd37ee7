"""Brings an index up to date with a folder."""

import dataclasses
import errno
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from caem_jax.encoders.extractor import Extractor
from caem_jax.errors import CaemError
from caem_jax.search.store import Entry, Store, stamp_of
from caem_jax.search.video_files import checksum, videos_under
from caem_jax.video.source import BrokenVideo, stated_duration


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
    """

    files_done: int = 0
    files_total: int = 0
    seconds_done: float = 0.0
    seconds_total: float = 0.0
    current: str | None = None
    seconds_left: float | None = None
    broken: tuple[str, ...] = ()


@dataclasses.dataclass
class Update:
    """What an update did. Paths are relative to the folder.

    Attributes:
        encoded: The files that were encoded.
        kept: The files whose rows the index had, under this name or another.
        broken: The files that cannot be read, now or when last tried, each with the reason.
        busy: Whether nothing was done, because another process or thread is indexing this folder.
    """

    encoded: list[str] = dataclasses.field(default_factory=list)
    kept: list[str] = dataclasses.field(default_factory=list)
    broken: dict[str, str] = dataclasses.field(default_factory=dict)
    busy: bool = False


class _Stopped(Exception):
    pass


class Indexer:
    """One update. The caller holds the folder's lock."""

    def __init__(
        self,
        folder: str,
        store: Store,
        extractor: Extractor,
        on_progress: Callable[[Progress], object],
        stop: threading.Event,
    ) -> None:
        self._folder = folder
        self._store = store
        self._extractor = extractor
        self._on_progress = on_progress
        self._stop = stop
        self._result = Update()
        self._progress = Progress()
        self._encoding_time = self._encoded_seconds = 0.0

    def run(self) -> Update:
        pending = self._pending()
        lengths = {path: stated_duration(self._full(path)) for path in pending if not self._stop.is_set()}
        self._report(files_total=len(pending), seconds_total=sum(lengths.values()), broken=self._broken())
        try:
            for number, (path, length) in enumerate(lengths.items()):
                until = self._progress.seconds_done + length
                self._report(current=path)
                self._index(path, pending[path], until)
                self._report(files_done=number + 1, seconds_done=until, current=None, broken=self._broken())
        except _Stopped:
            self._report(current=None)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise CaemError(
                f"The disk that holds the index {self._store.place} is full. Free some space, or give another "
                "--index. The videos indexed so far are kept."
            ) from error
        self._store.prune()
        return self._result

    def _broken(self) -> tuple[str, ...]:
        return tuple(self._result.broken.values())

    def _full(self, path: str) -> str:
        return os.path.join(self._folder, path)

    def _stamp(self, path: str) -> str:
        try:
            return stamp_of(self._full(path))
        except OSError:
            return "gone"

    def _pending(self) -> dict[str, str]:
        """The stamps of the files to read. What has gone or changed leaves the index at once."""
        stamps = {path: self._stamp(path) for path in videos_under(self._folder, skip=self._store.place)}
        entries = self._store.entries(self._folder)
        sizes = self._store.known_sizes()
        same = {path: entry for path, entry in entries.items() if entry.stamp == stamps.get(path)}
        whole = self._store.contents((entry.checksum for entry in same.values() if entry.checksum), check_again=True)
        self._result.kept += [path for path, entry in same.items() if entry.checksum in whole]
        self._result.broken |= {path: entry.problem for path, entry in same.items() if entry.problem}
        settled = {*self._result.kept, *self._result.broken}
        self._store.forget(self._folder, entries.keys() - settled)
        # A file of a known size has probably only moved, and can be searched again before the long work starts.
        order = sorted(stamps.keys() - settled, key=lambda path: (stamps[path].split()[0] not in sizes, path))
        return {path: stamps[path] for path in order}

    def _index(self, path: str, stamp: str, until: float) -> None:
        if self._stop.is_set():
            raise _Stopped
        try:
            mark = checksum(self._full(path))
        except OSError as error:  # Not recorded: the drive may come back, and trying again costs nothing.
            self._result.broken[path] = f"{self._full(path)} cannot be read ({error.strerror})."
            return
        try:
            is_new = not self._store.contents([mark])
            if is_new:
                self._store.add(mark, lambda write: self._encode(path, stamp, until, write))
        except BrokenVideo as error:
            self._result.broken[path] = problem = str(error).encode(errors="backslashreplace").decode()
            self._store.record(self._folder, path, Entry(stamp, None, problem))
        else:
            self._store.record(self._folder, path, Entry(stamp, mark, None))
            (self._result.encoded if is_new else self._result.kept).append(path)

    def _encode(self, path: str, stamp: str, until: float, write: Callable[[np.ndarray], object]) -> float:
        last = time.monotonic()

        def on_batch(rows: np.ndarray) -> None:
            nonlocal last
            if self._stop.is_set():
                raise _Stopped
            write(rows)
            seconds = len(rows) / self._extractor.description["rows_per_second"]
            now = time.monotonic()
            self._encoding_time += now - last
            last = now
            self._encoded_seconds += seconds
            self._report(seconds_done=min(self._progress.seconds_done + seconds, until))

        duration = self._extractor.stream(self._full(path), on_batch)
        if self._stamp(path) != stamp:
            raise BrokenVideo(f"{self._full(path)} changed while it was read. Search again once it is complete.")
        return duration

    def _report(self, **changes: object) -> None:
        progress = dataclasses.replace(self._progress, **changes)  # type: ignore[arg-type]
        if self._encoded_seconds:
            left = max(progress.seconds_total - progress.seconds_done, 0) * self._encoding_time / self._encoded_seconds
            progress = dataclasses.replace(progress, seconds_left=left)
        self._progress = progress
        self._on_progress(progress)
