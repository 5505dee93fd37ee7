"""Brings an index up to date with a folder. `extract`, `index`, `search` and `serve` all encode through this."""

import contextlib
import dataclasses
import errno
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import jax

from caem_jax import files
from caem_jax.encoders.extractor import Extractor
from caem_jax.errors import CaemError, argument, printable
from caem_jax.files import wait_for_all_processes
from caem_jax.search.index.drafts import Draft
from caem_jax.search.index.encoding import DraftEncoder, Pass, VideoJob
from caem_jax.search.index.progress import Progress, ProgressMeter
from caem_jax.search.index.store import FileEntry, IndexStore
from caem_jax.search.index.video_files import is_media_name, may_be_video, names_under, stamp_of, why_left_out
from caem_jax.video.source import BrokenVideo, UnreadableFile, stated_duration, was_misread

logger = logging.getLogger(__name__)

_GONE = "0 gone"  # the stamp of a file that is not there


@dataclasses.dataclass
class Update:
    """What an update did. Paths are relative to the folder.

    Attributes:
        encoded: The files that were encoded.
        kept: The files whose rows the index had, under this name or another.
        broken: The files that cannot be read, and others that may be videos, each with the reason.
        busy: Whether nothing was done, because another process or thread is indexing this folder.
    """

    encoded: list[str] = dataclasses.field(default_factory=list)
    kept: list[str] = dataclasses.field(default_factory=list)
    broken: dict[str, str] = dataclasses.field(default_factory=dict)
    busy: bool = False


@dataclasses.dataclass
class Indexer:
    """One update of one folder.

    Attributes:
        which: The pass to make.
        only: The videos to index, where the rest of the folder is to be left as it is.
        shared: Whether every process of the cluster makes this call, and encodes a share. The first alone returns the
            `Update` and writes the catalogue.
    """

    folder: str
    store: IndexStore
    extractor: Extractor
    on_progress: Callable[[Progress], object] = lambda _: None
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    which: Pass = Pass.FULL
    only: Sequence[str] | None = None
    shared: bool = False
    _result: Update = dataclasses.field(default_factory=Update, init=False)

    def run(self, wait: bool = False) -> Update:
        """If another process is indexing the folder, it returns `busy`, or else it can `wait`."""
        try:
            with contextlib.ExitStack() as stack:
                if self.shared and jax.process_index():
                    self._encode_a_share([])
                    return Update()
                if not take_lock(
                    stack, self.store.place / f".{files.digest(self.folder)}.lock", f"indexing {self.folder}", wait
                ):
                    return Update(busy=True)
                return self._update()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise CaemError(
                f"The disk that holds the index {self.store.place} is full. Free some space, or give another "
                f"{argument('index')}. The videos indexed so far are kept."
            ) from error

    def _update(self) -> Update:
        encoded = set(self._result.encoded)  # by a try that met a damaged catalogue
        self._result = Update(sorted(encoded))
        jobs = self._pending()
        if self.shared:
            self.shared = False  # The others have left by the time of any second try.
            self._encode_a_share(jobs)
        self._work(jobs)  # After shares, their drafts only need to be entered.
        self.store.prune()
        self._result.kept = [path for path in self._result.kept if path not in encoded]
        return self._result

    def _pending(self) -> list[VideoJob]:
        """The files to read. What has gone or changed leaves the index at once."""
        names = names_under(self.folder, skip=self.store.place) if self.only is None else self.only
        stamps = {path: self._stamp(path) for path in names if is_media_name(path) or may_be_video(path)}
        entries = self.store.entries(self.folder)
        sizes = self.store.known_sizes()
        same = {path: entry for path, entry in entries.items() if entry.stamp == stamps.get(path)}
        looked_at = (path for path in entries if self.only is None or path in stamps or self._stamp(path) == _GONE)
        self.store.forget(self.folder, set(looked_at) - same.keys())
        self._check_old_rows(same)
        same |= self._other_files({path: stamps[path] for path in stamps.keys() - same if not is_media_name(path)})
        held = self.store.contents((entry.checksum for entry in same.values() if entry.checksum), check_again=True)
        done = {checksum for checksum, content in held.items() if not self._has_work(content.draft)}
        self._result.kept += [path for path, entry in same.items() if entry.checksum in done]
        self._result.broken |= {path: entry.problem for path, entry in same.items() if entry.problem}
        waiting = filter(is_media_name, stamps.keys() - {*self._result.kept, *self._result.broken})
        # A file of a known size has probably only moved, and can be searched again before the long work starts.
        order = sorted(waiting, key=lambda path: (path in same or stamps[path].split()[0] not in sizes, path))
        # A checksum that nothing was made under is worked out again, since the catalogue may have garbled it.
        checksums = {path: mark for path, (_, mark, _) in same.items() if mark and self.store.has_draft(mark)}
        return [VideoJob(path, self._full(path), stamps[path], checksums.get(path, "")) for path in order]

    def _has_work(self, draft: Draft | None) -> bool:
        if draft is None or self.which is Pass.SPARSE:
            return False
        return self.which is Pass.FULL or bool(draft.closer_rows)

    def _check_old_rows(self, entries: dict[str, FileEntry]) -> None:
        """Format 1 misread some kinds of video. Their rows go, and the others' stay."""
        durations = self.store.unchecked()
        misread = {}
        for path, (_, checksum, _) in entries.items():
            if checksum in durations and not self.stop.is_set():
                with contextlib.suppress(BrokenVideo):
                    crops = self.extractor.description["kind"] == "clip"
                    misread[checksum] = was_misread(self._full(path), durations[checksum], crops)
        self.store.checked(misread)

    def _other_files(self, stamps: dict[str, str]) -> dict[str, FileEntry]:
        """FFmpeg is asked once about each file that may be a video by another name."""
        entries = {}
        for path, stamp in sorted(stamps.items()):
            try:
                entries[path] = FileEntry(stamp, None, printable(why_left_out(self._full(path))))
            except UnreadableFile as error:
                self._result.broken[path] = printable(error)
        self.store.record(self.folder, entries)
        return entries

    def _encode_a_share(self, jobs: list[VideoJob]) -> None:
        with dealt_out(jobs, self.store.place, self.folder, self.which) as share:
            self._work(share, uses_catalogue=False)

    def _work(self, jobs: list[VideoJob], uses_catalogue: bool = True) -> None:
        for job in jobs:
            job.seconds = 0 if self.stop.is_set() else stated_duration(job.file)
        work = "closer" if self.which is Pass.CLOSER else "picture"
        meter = ProgressMeter(jobs, self.on_progress, self._result.broken, work)
        encoder = DraftEncoder(
            self.store, self.extractor, self.store.is_final if uses_catalogue else self.store.has_rows
        )
        copies = []
        with contextlib.closing(encoder.run(jobs, self.which)) as steps:
            while not self.stop.is_set() and (step := next(steps, None)):
                job = step.job
                if uses_catalogue and step.is_over:
                    if job.original and (job.original.error or not meter.has_finished(job.original)):
                        copies.append(job)
                    else:
                        self._settle(job)
                elif uses_catalogue and not meter.has_begun(job):
                    # After a kill, a large file's checksum is then not worked out again.
                    self.store.record(self.folder, {job.path: FileEntry(job.stamp, job.checksum, None)})
                meter.advance(job, step.seconds, step.is_over)
        orphans = []  # What failed in one file says nothing of its copies.
        for job in () if self.stop.is_set() else copies:
            if job.original and job.original.error:
                orphans.append(dataclasses.replace(job, original=None))
            else:
                self._settle(job)
        meter.report(current=None)
        if orphans:
            self._work(orphans)

    def _settle(self, job: VideoJob) -> None:
        """Enters a job that is over into the catalogue."""
        if job.error:
            self._result.broken[job.path] = printable(job.error)
            if not isinstance(job.error, UnreadableFile):  # A drive may come back, and its rows so far are good.
                self.store.record(self.folder, {job.path: FileEntry(job.stamp, None, printable(job.error))})
                self.store.drop_draft(job.checksum)
            return
        is_new = not job.original and not self.store.is_final(job.checksum)
        if is_new:
            self.store.adopt_draft(job.checksum)
        self.store.record(self.folder, {job.path: FileEntry(job.stamp, job.checksum, None)})
        (self._result.encoded if is_new else self._result.kept).append(job.path)

    def _full(self, path: str) -> str:
        return os.path.join(self.folder, path)

    def _stamp(self, path: str) -> str:
        try:
            return stamp_of(self._full(path))
        except OSError:
            return _GONE


def take_lock(stack: contextlib.ExitStack, lock: files.Path, work: str, wait: bool = True) -> bool:
    """Whether `stack` now holds the lock. It says so if it waits for another process's `work`."""
    with contextlib.suppress(CaemError):
        stack.enter_context(files.locked(lock, "busy"))
        return True
    if wait:
        logger.info("Waiting for another process, which is %s.", work)
        stack.enter_context(files.locked(lock))
    return wait


@contextlib.contextmanager
def dealt_out(jobs: Sequence[VideoJob], index: files.Path, folder: str, work: str) -> Iterator[list[VideoJob]]:
    """This process's share of the first one's jobs. All leave the block together, and those jobs gain checksums."""
    process = jax.process_index()
    shares = [index / f".{files.digest(folder)}.{work}_{number}.json" for number in range(jax.process_count())]

    def hand_over(share: Sequence[VideoJob], file: files.Path) -> None:
        listed = [[job.path, job.file, job.stamp, job.checksum, job.seconds] for job in share]
        files.write_bytes(file, json.dumps(listed).encode(), private=True)

    # By length where it is known, and else by size, the shares are about equal.
    largest_first = sorted(jobs, key=lambda job: (-job.seconds, -int(job.stamp.split()[0])))
    for number, file in enumerate([] if process else shares):
        hand_over(largest_first[number :: len(shares)], file)
    wait_for_all_processes(f"{work} dealt")
    if not shares[process].exists():
        raise CaemError(f"The processes do not all see {index}. Give an {argument('index')} on a shared disk.")
    own = [VideoJob(*job) for job in json.loads(shares[process].read_bytes())]
    yield own
    hand_over(own, shares[process])
    wait_for_all_processes(f"{work} done")
    for number, file in enumerate([] if process else shares):
        for job, listed in zip(largest_first[number :: len(shares)], json.loads(file.read_bytes()), strict=True):
            job.checksum = VideoJob(*listed).checksum
        file.unlink()
