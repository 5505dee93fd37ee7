"""An index on disk: one file of rows for each video, and an SQLite catalogue of them.

Rows are kept by the checksum of the video's content, so a file that is moved, renamed or copied finds them again.
A rows file is whole before the catalogue names it. Until then the video has a draft. Rows that the catalogue has lost
are entered again from the record beside them.
"""

import contextlib
import dataclasses
import functools
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.search.index import catalogue, records
from caem_jax.search.index.catalogue import CATALOGUE
from caem_jax.search.index.drafts import Draft
from caem_jax.search.index.summaries import Summary, mean_row, summarise
from caem_jax.search.index.transcript_files import Transcripts
from caem_jax.search.index.video_files import stamp_of

KEEP_DAYS = 30  # for the rows and the transcript of a video that has gone, since it may turn up elsewhere
PREVIEW_DAYS = 7  # since it was last played
PREVIEW_BYTES = 5 * 10**9
_ROWS_AT_ONCE = 4096


class FileEntry(NamedTuple):
    """What is known of a file: the checksum of its content, or else why it is left out, which is "" for no video."""

    stamp: str
    checksum: str | None
    problem: str | None


@dataclasses.dataclass(frozen=True)
class StoredRows:
    """The rows of one video or track, with their summary."""

    duration: float
    summary: Summary
    file: str
    stamp: str  # of the rows' file or of the draft's, when the summary was made
    draft: Draft | None = None  # while the rows are provisional

    @property
    def rows(self) -> Float[np.ndarray, "rows width"]:
        """Final rows are memory-mapped, so only what is used is read."""
        if self.draft:
            with contextlib.suppress(FileNotFoundError):  # It has just been finished.
                return self.draft.rows()
        return np.asarray(np.memmap(self.file, "<f4", "r")).reshape(-1, self.summary.shape[1])

    @functools.cached_property
    def mean(self) -> Float[np.ndarray, " width"]:
        return mean_row(self.summary)

    def exists(self) -> bool:
        return bool(self.draft and os.path.exists(self.draft.file)) or os.path.exists(self.file)


def _crc(path: files.PathLike) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _summary_crc(summary: bytes, duration: float, stamp: str) -> int:
    """It also fails for a garbled duration, and once the file of rows has changed."""
    return zlib.crc32(summary, zlib.crc32(f"{float(duration)} {stamp}".encode()))


class IndexStore:
    """The rows, drafts and catalogue of one index. Any number of threads and processes may use it at once."""

    def __init__(self, place: files.Path, width: int, rate: float) -> None:
        self.place = place
        self.transcripts = Transcripts(place)
        self._width = width
        self._rate = rate
        self._rows_folder = os.fspath(place / "rows")
        self._loaded: dict[str, StoredRows] = {}
        self._sketches: dict[str, StoredRows] = {}

    def entries(self, folder: str) -> dict[str, FileEntry]:
        """By their paths, in order."""
        with self.catalogue() as db:
            query = "SELECT path, stamp, checksum, problem FROM files WHERE folder = ? ORDER BY path"
            return {os.fsdecode(path): FileEntry(*rest) for path, *rest in db.execute(query, [os.fsencode(folder)])}

    def record(self, folder: str, entries: Mapping[str, FileEntry]) -> None:
        if rows := [(os.fsencode(folder), os.fsencode(path), *entry) for path, entry in entries.items()]:
            with self.catalogue(write=True) as db:
                db.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def forget(self, folder: str, paths: Iterable[str]) -> None:
        if keys := [(os.fsencode(folder), os.fsencode(path)) for path in paths]:
            with self.catalogue(write=True) as db:
                chosen = "FROM files WHERE folder = ? AND path = ?"
                now = time.time()
                unused = f"REPLACE INTO unused SELECT checksum, ? {chosen} AND checksum IS NOT NULL"
                db.executemany(unused, [(now, *key) for key in keys])
                db.executemany(f"DELETE {chosen}", keys)

    def known_sizes(self) -> set[str]:
        with self.catalogue() as db:
            return {stamp.split()[0] for (stamp,) in db.execute("SELECT stamp FROM files WHERE checksum IS NOT NULL")}

    def contents(
        self, checksums: Iterable[str], check_again: bool = False, drafts: bool = True
    ) -> dict[str, StoredRows]:
        """Those that can be searched. A summary is read once, and rows are checked whenever their file has changed."""
        checksums = list(checksums)
        with self.catalogue() as db:
            unknown = [each for each in checksums if check_again or each not in self._loaded]
            unverified = [each for each in unknown if not self._load(db, each)]
        for checksum in unverified:
            self._verify(checksum)
        sketched = (each for each in checksums if drafts and each not in self._loaded and self.has_draft(each))
        found = {each: self._sketch(each) for each in sketched}
        return {each: content for each in checksums if (content := self._loaded.get(each) or found.get(each))}

    def is_final(self, checksum: str) -> bool:
        return bool(self.contents([checksum], drafts=False))

    def has_rows(self, checksum: str) -> bool:
        """Nearly `is_final`, without a look at the catalogue."""
        return os.path.exists(self._rows_file(checksum))

    def draft_file(self, checksum: str) -> str:
        return os.path.join(self.place, "drafts", f"{checksum}.draft")

    def has_draft(self, checksum: str) -> bool:
        return os.path.exists(self.draft_file(checksum))

    def draft(self, checksum: str) -> Draft | None:
        try:
            return Draft(self.draft_file(checksum), self._width, self._rate)
        except FileNotFoundError:
            return None

    def adopt_draft(self, checksum: str) -> None:
        """Turns a draft that is finished into final rows."""
        draft = self.draft(checksum)
        if draft is None or not draft.is_finished:
            return
        blocks = (draft.rows(first, first + _ROWS_AT_ONCE) for first in range(0, draft.count, _ROWS_AT_ONCE))
        self.add(checksum, blocks, draft.duration)
        self.drop_draft(checksum)

    def drop_draft(self, checksum: str) -> None:
        self._sketches.pop(checksum, None)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.draft_file(checksum))

    def unchecked(self) -> dict[str, float]:
        """The duration of each video whose rows date from format 1, and may be wrong."""
        with self.catalogue() as db:
            return dict(db.execute("SELECT checksum, duration FROM unchecked JOIN contents USING (checksum)"))

    def checked(self, is_wrong: Mapping[str, bool]) -> None:
        if is_wrong:
            self._remove([checksum for checksum in is_wrong if is_wrong[checksum]])
            with self.catalogue(write=True) as db:
                db.executemany("DELETE FROM unchecked WHERE checksum = ?", zip(is_wrong))

    def add(self, checksum: str, blocks: Iterable[Float[np.ndarray, "rows width"]], duration: float) -> None:
        """Each block of rows goes straight to disk."""
        file = self._rows_file(checksum)
        with files.atomic_file(file, private=True, tidy=False) as partial:
            with open(partial, "wb") as output:
                for rows in blocks:
                    output.write(rows.astype("<f4").tobytes())
            crc = _crc(partial)
            records.write(catalogue.rows_record(self.place, checksum), [duration, crc])
        self._enter(checksum, duration, crc)

    def prune(self) -> None:
        """Removes what was made of videos that left `KEEP_DAYS` ago, and what a killed process left half written.

        Only a video that was seen to leave counts, so one that a damaged catalogue has lost stays.
        """
        now = time.time()
        with self.catalogue(write=True) as db:
            db.execute("DELETE FROM unused WHERE checksum IN (SELECT checksum FROM files)")
            db.execute("DELETE FROM dates WHERE (folder, path) NOT IN (SELECT folder, path FROM files)")
            old = db.execute("SELECT checksum FROM unused WHERE since < ?", [now - KEEP_DAYS * 86_400]).fetchall()
        for (checksum,) in old:
            self.drop_draft(checksum)
            for transcript in self.transcripts.files_of(checksum):
                transcript.unlink(missing_ok=True)
            self._remove([checksum])
        for partial in self.place.glob("*/.*.partial"):
            with contextlib.suppress(FileNotFoundError):
                if os.path.getmtime(partial) < now - 3_600:  # A younger one may belong to a living process.
                    partial.unlink()
        self.prune_previews()

    def prune_previews(self) -> None:
        """Keeps those played last, within `PREVIEW_DAYS` and `PREVIEW_BYTES`. The very last may be of any size."""
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
            previews = {path: os.stat(path) for path in self.place.glob("previews/[!.]*.mp4")}
            kept = 0
            for path, status in sorted(previews.items(), key=lambda item: -item[1].st_atime):
                is_too_much = kept and kept + status.st_size > PREVIEW_BYTES
                if is_too_much or status.st_atime < time.time() - PREVIEW_DAYS * 86_400:
                    path.unlink()
                else:
                    kept += status.st_size

    def preview_file(self, checksum: str) -> files.Path:
        return self.place / "previews" / f"{checksum}.mp4"

    def version(self) -> Any:
        """Differs after every change to the catalogue."""
        return self._noted("version")

    def note(self, name: str) -> bytes | None:
        """None if it is missing or damaged."""
        kept = self._noted(name)
        return kept[4:] if isinstance(kept, bytes) and kept[:4] == zlib.crc32(kept[4:]).to_bytes(4) else None

    def _noted(self, name: str) -> Any:
        with self.catalogue() as db:
            return (db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone() or [None])[0]

    def announce_change(self) -> None:
        """Gives the catalogue a new version, so that readers see the drafts that have grown."""
        with self.catalogue(write=True):
            pass

    def keep_note(self, name: str, value: bytes) -> None:
        with self.catalogue(write=True) as db:
            db.execute("REPLACE INTO notes VALUES (?, ?)", [name, zlib.crc32(value).to_bytes(4) + value])

    def _rows_file(self, checksum: str) -> str:
        return f"{self._rows_folder}/{checksum}.f32"

    def _load(self, db: sqlite3.Connection, checksum: str) -> bool:
        """Whether the catalogue has a sound summary, of a rows file that has not changed since it was checked."""
        if not self.has_rows(checksum):
            return False
        file = self._rows_file(checksum)
        stamp = stamp_of(file)
        if loaded := self._loaded.get(checksum):
            return loaded.stamp == stamp
        query = "SELECT summary, duration, summary_crc FROM contents WHERE checksum = ?"
        summary, duration, crc = db.execute(query, [checksum]).fetchone() or (b"", 0, None)
        if crc == _summary_crc(summary, duration, stamp):
            summary = np.frombuffer(summary, np.int8).reshape(-1, self._width)
            self._loaded[checksum] = StoredRows(duration, summary, file, stamp)
        return checksum in self._loaded

    def _verify(self, checksum: str) -> None:
        """Enters sound rows into the catalogue anew, and sets damaged ones aside."""
        self._loaded.pop(checksum, None)
        if not self.has_rows(checksum):
            return
        record = records.read(catalogue.rows_record(self.place, checksum))
        with self.catalogue() as db:
            query = "SELECT duration, rows_crc FROM contents WHERE checksum = ?"
            duration, crc = record or db.execute(query, [checksum]).fetchone() or (0.0, None)
        if crc == _crc(self._rows_file(checksum)):
            if not record:
                records.write(catalogue.rows_record(self.place, checksum), [duration, crc])
            self._enter(checksum, duration, crc)
        else:
            records.set_aside(files.Path(self._rows_file(checksum)), "fails its check")

    def _enter(self, checksum: str, duration: float, crc: int) -> None:
        file = self._rows_file(checksum)
        summary = summarise(np.asarray(np.memmap(file, "<f4", "r")).reshape(-1, self._width), self._rate)
        stamp = stamp_of(file)
        values = [checksum, duration, crc, _summary_crc(summary.tobytes(), duration, stamp), summary.tobytes()]
        with self.catalogue(write=True) as db:
            db.execute("REPLACE INTO contents VALUES (?, ?, ?, ?, ?)", values)
        self._loaded[checksum] = StoredRows(duration, summary, file, stamp)

    def _sketch(self, checksum: str) -> StoredRows | None:
        """A draft can be searched once a pass over it has ended. It is read again when it has grown."""
        with contextlib.suppress(FileNotFoundError):  # Another thread has just finished it.
            stamp = stamp_of(self.draft_file(checksum))
            if (sketch := self._sketches.get(checksum)) and sketch.stamp == stamp:
                return sketch
            if (draft := self.draft(checksum)) and draft.duration:
                summary = summarise(draft.rows(), self._rate)
                sketch = StoredRows(draft.duration, summary, self._rows_file(checksum), stamp, draft)
                self._sketches[checksum] = sketch
                return sketch
        return None

    def _remove(self, checksums: list[str]) -> None:
        """The files go first, or they would be entered again."""
        for checksum in checksums:
            self._loaded.pop(checksum, None)
            self.preview_file(checksum).unlink(missing_ok=True)
            files.Path(self._rows_file(checksum)).unlink(missing_ok=True)
            catalogue.rows_record(self.place, checksum).unlink(missing_ok=True)
        with self.catalogue(write=True) as db:
            for table in ("contents", "unused", "unchecked"):
                db.executemany(f"DELETE FROM {table} WHERE checksum = ?", zip(checksums))

    @contextlib.contextmanager
    def catalogue(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """A connection of its own for each use, so that threads share none. A write is one transaction."""
        with catalogue.opened(self.place / CATALOGUE) as db:
            if write:
                db.execute("REPLACE INTO notes VALUES ('version', random())")
            yield db
