"""Encodes video files into their drafts. It never opens the catalogue, so any number of processes can do it."""

import contextlib
import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caem_jax import files
from caem_jax.encoders.extractor import Extractor
from caem_jax.search import SPARSE_SECONDS
from caem_jax.search.index import drafts
from caem_jax.search.index.drafts import Draft, RecordHeader, RecordKind
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.summaries import stretches
from caem_jax.search.index.video_files import checksum, stamp_of
from caem_jax.video.source import BrokenVideo, UnreadableFile, sound_only_duration

_Marked = Iterator[tuple[RecordHeader, np.ndarray | None]]


class Pass(enum.StrEnum):
    """How closely an update looks. The first pass of the docs is `SPARSE` and then `CLOSER`."""

    SPARSE = "sketching"  # after which a video can be searched
    CLOSER = "looking closer"  # where its rows differ
    FULL = "encoding"


@dataclasses.dataclass(eq=False)
class VideoJob:
    """One file, and what has been learnt of it."""

    path: str  # relative to the folder
    file: str
    stamp: str
    checksum: str = ""
    seconds: float = 0.0  # as its header states
    error: BrokenVideo | None = None
    original: "VideoJob | None" = None  # an earlier job with the same content, which does the work
    last_row: np.ndarray | None = None


class JobStep(NamedTuple):
    """A job has got as far as `seconds`, or is over."""

    job: VideoJob
    seconds: float
    is_over: bool


class DraftEncoder:
    """Decodes videos and appends their rows to their drafts."""

    def __init__(self, store: IndexStore, extractor: Extractor, is_final: Callable[[str], bool]) -> None:
        """`is_final` tells by a checksum whether the index has that content's final rows."""
        self._is_final = is_final
        self._store = store
        self._extractor = extractor
        self._rate = extractor.description["rows_per_second"]
        self._first_with: dict[str, VideoJob] = {}

    def run(self, jobs: Iterable[VideoJob], which: Pass) -> Generator[JobStep, None, None]:
        """Each pass goes on from what the drafts hold."""
        frames = {Pass.SPARSE: self._sparse, Pass.CLOSER: self._closer, Pass.FULL: self._full}[which]
        return self._written(self._guarded(job, frames) for job in jobs)

    def run_ahead(self, wanted: Mapping[VideoJob, Sequence[int]]) -> None:
        """Encodes these rows out of turn. The full pass will name a video that fails."""
        list(self._written(self._guarded(job, lambda job, _: self._ahead(job, wanted[job])) for job in wanted))

    def _written(self, sources: Iterable[Generator[Any, None, None]]) -> Generator[JobStep, None, None]:
        with contextlib.closing(self._extractor.encode_all(sources)) as batches:
            for batch in batches:
                for job, group in itertools.groupby(batch, lambda item: item[0][0]):
                    yield self._write(job, [(mark, row) for (_, mark), row in group])

    def _write(self, job: VideoJob, marked: list[tuple[RecordHeader | None, np.ndarray | None]]) -> JobStep:
        marks = [mark for mark, _ in marked if mark]
        rows = np.zeros((len(marks), self._extractor.width), np.float32)
        for number, (_, row) in enumerate(marked[: len(marks)]):
            job.last_row = job.last_row if row is None else row
            rows[number] = 0 if job.last_row is None else job.last_row
        if marks:
            drafts.append(self._store.draft_file(job.checksum), marks, rows)
        reached = max((mark.number + 1 for mark in marks), default=0) / self._rate
        return JobStep(job, reached, len(marks) < len(marked))

    def _guarded(
        self, job: VideoJob, frames: Callable[[VideoJob, Draft | None], _Marked]
    ) -> Generator[Any, None, None]:
        """Runs on a thread that decodes. The job's last item has no mark."""
        try:
            job.checksum = job.checksum or checksum(job.file)
            first = self._first_with.setdefault(job.checksum, job)
            if first is not job:
                job.original = first
            elif not self._is_final(job.checksum):
                seconds = sound_only_duration(job.file)
                marked = _without_picture(seconds) if seconds else frames(job, self._store.draft(job.checksum))
                for mark, pixels in _while_unchanged(job, marked):
                    yield (job, mark), pixels
        except BrokenVideo as error:
            job.error = error
        except OSError as error:
            job.error = UnreadableFile(f"{job.file} cannot be read ({error.strerror}). Check the drive, and try again.")
        yield (job, None), None

    def _sparse(self, job: VideoJob, draft: Draft | None) -> _Marked:
        if draft is not None and draft.duration:
            return
        reader = self._extractor.reader(job.file)
        done = draft.known_rows() if draft is not None else set()
        for number, picture in reader.sparse_pictures(max(SPARSE_SECONDS, 1 / self._rate)):
            if number not in done:
                yield RecordHeader(RecordKind.SPARSE, number), self._extractor.prepare(picture)
        yield RecordHeader(RecordKind.SKETCHED, int(not reader.is_fixed_camera), reader.duration), None

    def _closer(self, job: VideoJob, draft: Draft | None) -> _Marked:
        return self._ahead(job, draft.closer_rows) if draft is not None and draft.duration else self._sparse(job, draft)

    def _ahead(self, job: VideoJob, numbers: Sequence[int]) -> _Marked:
        """Rows that lie close together are decoded in one go, since a seek goes back to a key frame."""
        wanted = set(numbers)
        reach = math.ceil(SPARSE_SECONDS * self._rate)
        for first, last in stretches(((number, number + reach) for number in wanted), max(wanted, default=0) + reach):
            with contextlib.closing(self._extractor.reader(job.file).pictures(first)) as pictures:
                for number, picture in zip(range(first, last - reach + 1), pictures, strict=False):
                    if number in wanted:
                        yield RecordHeader(RecordKind.AHEAD, number), self._extractor.prepare(picture)

    def _full(self, job: VideoJob, draft: Draft | None) -> _Marked:
        if draft is not None and draft.is_finished:
            return
        reader = self._extractor.reader(job.file)
        first = draft.final_rows if draft is not None else 0
        numbers: Iterator[int] = itertools.count(first)
        pictures: Iterator[Any] = reader.pictures(first)
        if draft is not None and first:
            # Whether the next frames are still is judged against this one, as it would have been without a stop.
            numbers = itertools.chain([draft.last_new_row], numbers)
            pictures = itertools.chain(itertools.islice(reader.pictures(draft.last_new_row), 1), pictures)
        count = first
        for pixels, number in zip(self._extractor.new_frames(pictures), numbers, strict=False):
            count = max(count, number + 1)
            yield RecordHeader(RecordKind.REPEAT if pixels is None else RecordKind.FINAL, number), pixels
        yield RecordHeader(RecordKind.FINISHED, count, reader.duration), None


def _without_picture(seconds: float) -> _Marked:
    """One row of zeros gives a file of sound its place in the index."""
    yield RecordHeader(RecordKind.FINAL, 0), None
    yield RecordHeader(RecordKind.FINISHED, 1, seconds), None


def _while_unchanged(job: VideoJob, frames: _Marked) -> _Marked:
    """No frame of a file that replaces this one reaches the draft, so a copy of the old file can go on from it.

    A bucket is too slow to ask at each frame. There a change counts as a broken video, whose draft is dropped.
    """
    is_local = not files.is_remote(job.file)
    changed = f"{job.file} changed while it was read. Search again once it is complete."
    try:
        for mark, pixels in frames:
            if (is_local or mark.kind >= RecordKind.SKETCHED) and stamp_of(job.file) != job.stamp:
                raise BrokenVideo(changed)
            yield mark, pixels
    except BrokenVideo as error:
        if is_local and stamp_of(job.file) != job.stamp:
            raise UnreadableFile(changed) from error
        raise
