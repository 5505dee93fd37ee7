"""The rows that a video has so far. They are only ever appended to a file, so a kill loses none that were written."""

import enum
import fcntl
import functools
import itertools
import math
import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.readers.features import unit_rows

# Chosen on 200 clips of MSR-VTT, as the most that stays under 30% of their frames.
_CLOSER_SECONDS = 4
_ALIKE = 0.9  # the cosine of rows between which the first pass does not look


class RecordKind(enum.IntEnum):
    """What a record holds. Of two rows with one number, the later kind counts."""

    SPARSE = 1  # a provisional row, of a frame near its time
    AHEAD = 2  # a provisional row of the very frame, made out of turn
    REPEAT = 3  # a final row that equals the one before
    FINAL = 4
    SKETCHED = 5  # the end of the first pass, with a duration that is close
    FINISHED = 6  # the end of the full pass, with the duration


class RecordHeader(NamedTuple):
    """What a draft's record says about its row."""

    kind: RecordKind
    number: int  # of the row. At SKETCHED it is 1 if the view changes, and at FINISHED the number of rows.
    seconds: float = 0.0


class Draft:
    """A file of records as it was when this object was made. One that is damaged or half written is left out."""

    def __init__(self, file: str, width: int, rate: float) -> None:
        self.file = file
        self._width = width
        self._rate = rate
        records = self._records()
        whole = np.flatnonzero([zlib.crc32(record.tobytes()[4:]) == record["crc"] for record in records])
        whole = whole[np.argsort(records["kind"][whole], kind="stable")]
        kinds = records["kind"][whole]
        rows = whole[kinds < RecordKind.SKETCHED]
        numbers = records["number"][rows]
        ends = records[whole[kinds >= RecordKind.SKETCHED]]
        # Until a pass has ended, there is no duration, and the video cannot be searched.
        self.duration = float(ends[-1]["seconds"]) if len(ends) and len(rows) else 0.0
        has_finished = RecordKind.FINISHED in kinds
        count = int(ends[-1]["number"]) if has_finished else max(math.ceil(self.duration * rate - 0.5), 1)
        self.count = count
        self._view_changes = bool(ends["number"][ends["kind"] == RecordKind.SKETCHED].any())
        self._places = np.full(max(count, numbers.max(initial=0) + 1), -1)
        self._kinds = np.zeros(len(self._places), int)
        self._places[numbers] = rows
        self._kinds[numbers] = records["kind"][rows]
        self.final_rows = int(np.append(self._kinds >= RecordKind.REPEAT, False).argmin())
        self.is_finished = has_finished and self.final_rows >= count

    @property
    def last_new_row(self) -> int:
        """Among the final rows, the last that is no repeat."""
        return int(np.flatnonzero(self._kinds[: self.final_rows] == RecordKind.FINAL).max(initial=0))

    @property
    def is_exact(self) -> Bool[np.ndarray, " rows"]:
        """Which rows are of their own frame."""
        return self._kinds[: self.count] >= RecordKind.AHEAD

    @functools.cached_property
    def encoded_share(self) -> float:
        return float((self._kinds[: self.count] > 0).mean())

    @functools.cached_property
    def closer_rows(self) -> list[int]:
        """The missing rows that the first pass wants: every few seconds between rows that differ, and after them."""
        known = np.flatnonzero(self._kinds[: self.count])
        if not (self._view_changes and len(known)):
            return []
        rows = unit_rows(self._records()["row"][self._places[known]])
        differs = ((rows[1:] * rows[:-1]).sum(axis=1) < _ALIKE).tolist()
        gaps = list(itertools.compress(itertools.pairwise(known.tolist()), differs))
        last = self.count - 1 - math.ceil(self._rate)  # The last second is often a fade.
        if all(differs[-1:]) and last - known[-1] >= _CLOSER_SECONDS * self._rate / 2:
            gaps.append((known[-1], last))
        wanted = set()
        for start, end in gaps:
            parts = math.ceil((end - start) / (_CLOSER_SECONDS * self._rate))
            wanted.update(np.linspace(start, end, parts + 1).round().astype(int).tolist())
        return sorted(wanted - self.known_rows())

    def known_rows(self) -> set[int]:
        """The numbers of the rows that it holds, final or not."""
        return set(np.flatnonzero(self._kinds).tolist())

    def rows(self, first: int = 0, last: int | None = None) -> Float[np.ndarray, "rows width"]:
        """The nearest row stands in for one that is missing."""
        return np.asarray(self._records()["row"][self._nearest()[first:last]])

    def _nearest(self) -> Int[np.ndarray, " rows"]:
        known = np.flatnonzero(self._kinds)
        halfway = (known[1:] + known[:-1]) / 2
        return self._places[known[np.searchsorted(halfway, np.arange(self.count))]]

    def _records(self) -> np.ndarray:
        layout = _layout(self._width)
        count = os.path.getsize(self.file) // layout.itemsize
        return np.asarray(np.memmap(self.file, layout, "r", shape=count)) if count else np.zeros(0, layout)


def _layout(width: int) -> np.dtype:
    return np.dtype([("crc", "<u4"), ("kind", "<u4"), ("number", "<i8"), ("seconds", "<f8"), ("row", "<f4", width)])


def append(file: str, marks: Sequence[RecordHeader], rows: Float[np.ndarray, "marks width"]) -> None:
    """Any number of threads and processes may append to one file."""
    records = np.zeros(len(marks), _layout(rows.shape[1]))
    records["kind"], records["number"], records["seconds"] = zip(*marks, strict=True)
    records["row"] = rows
    records["crc"] = [zlib.crc32(record.tobytes()[4:]) for record in records]
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
        fcntl.flock(output, fcntl.LOCK_EX)
        size = os.fstat(output.fileno()).st_size
        output.truncate(size - size % records.itemsize)  # A kill may have left half a record.
        output.write(records.tobytes())
