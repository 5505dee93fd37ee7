"""The timed text of videos in the catalogue: which tracks each file has, their cues, and where words occur in them.

A track is known by the checksum of its cues. It is one document of the full-text index, with a line for each cue, so
that a phrase is found across cues too.
"""

import itertools
import json
import os
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caem_jax import files
from caem_jax.readers.cues import Cue
from caem_jax.search.index import catalogue, records, words
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.summaries import stretches

_CONTROL = re.compile("[\x00-\x1f\ud800-\udfff]")
_CRC_NOTE = "FROM notes WHERE name = 'text crc'"  # It is missing from a change of the text until the next `prune`.


class FileText(NamedTuple):
    """What a video says, as its file, its subtitles and its transcript were at `stamp`."""

    stamp: str  # It begins with the video's checksum.
    tracks: dict[str, str]  # by their names
    problems: dict[str, str]  # by the path of the file that cannot be read
    is_unheard: bool  # It has sound, and neither subtitles nor a whole transcript.


class Tracks:
    """The subtitles and transcripts of one folder, as the catalogue holds them."""

    def __init__(self, store: IndexStore, folder: str) -> None:
        self._store = store
        self._folder = os.fsencode(folder)
        self._encoding_file = store.place / "speech" / f"subtitles-{files.digest(folder)}.json"
        self._read: tuple[object, dict[str, FileText]] = (object(), {})
        self._is_checked = False

    def subtitle_encoding(self) -> str:
        """The one that was last given for this folder, or "" for a guess."""
        return (records.read(self._encoding_file) or {}).get("encoding", "")

    def keep_subtitle_encoding(self, encoding: str) -> None:
        files.require_encoding(encoding)
        records.write(self._encoding_file, {"encoding": encoding})

    def by_path(self) -> dict[str, FileText]:
        """A file that names an unknown track is left out, and so read again."""
        version = self._store.version()
        if version != self._read[0]:
            with self._store.catalogue() as db:
                db.execute("BEGIN")  # so that no other process writes between the note and the text
                noted = None if self._is_checked else db.execute(f"SELECT value {_CRC_NOTE}").fetchone()
                if noted and noted[0] != catalogue.text_crc(db):
                    raise ValueError("its text fails its check")
                self._is_checked = True
                query = "SELECT path, stamp, tracks, problems, is_unheard FROM texts WHERE folder = ?"
                texts = {
                    os.fsdecode(path): FileText(stamp, dict(json.loads(tracks)), json.loads(problems), bool(is_unheard))
                    for path, stamp, tracks, problems, is_unheard in db.execute(query, [self._folder])
                }
                known = {track for (track,) in db.execute("SELECT track FROM tracks")}
                sound = {path: text for path, text in texts.items() if known.issuperset(text.tracks.values())}
            self._read = (version, sound)
        return self._read[1]

    def record(
        self,
        path: str,
        stamp: str,
        duration: float,
        tracks: Mapping[str, Sequence[Cue]],
        problems: dict[str, str],
        is_unheard: bool,
    ) -> None:
        distinct: dict[str, str] = {}
        with self._store.catalogue(write=True) as db:
            db.execute(f"DELETE {_CRC_NOTE}")
            for name, cues in tracks.items():
                track = files.digest([round(duration), cues])
                if track not in distinct.values():
                    distinct[name] = track
                times = np.array([cue[:2] for cue in cues], "<f8").tobytes()
                added = db.execute("INSERT OR IGNORE INTO tracks VALUES (NULL, ?, ?, ?)", [track, duration, times])
                if added.rowcount:
                    lines = "\n".join(_CONTROL.sub(" ", cue.text) for cue in cues)
                    row = [added.lastrowid, lines, words.normalised(lines)]
                    db.execute("INSERT INTO words (rowid, text, normalised) VALUES (?, ?, ?)", row)
            values = [self._folder, os.fsencode(path), stamp, json.dumps(distinct), json.dumps(problems), is_unheard]
            db.execute("REPLACE INTO texts VALUES (?, ?, ?, ?, ?, ?)", values)

    def prune(self) -> set[str]:
        """Forgets the text of files that have gone, notes the CRC of the rest, and gives its tracks in all folders."""
        with self._store.catalogue() as db:
            db.execute("DELETE FROM texts WHERE (folder, path) NOT IN (SELECT folder, path FROM files)")
            named = (dict(json.loads(tracks)) for (tracks,) in db.execute("SELECT tracks FROM texts"))
            in_use = {track for tracks in named for track in tracks.values()}
            unused = [[number] for number, track in db.execute("SELECT id, track FROM tracks") if track not in in_use]
            db.executemany("DELETE FROM words WHERE rowid = ?", unused)
            db.executemany("DELETE FROM tracks WHERE id = ?", unused)
            if db.total_changes:
                db.execute(f"DELETE {_CRC_NOTE}")
            db.commit()  # Only this writes the full-text index.
            db.execute("BEGIN IMMEDIATE")
            if not db.execute(f"SELECT value {_CRC_NOTE}").fetchone():
                db.execute("INSERT INTO notes VALUES ('text crc', ?)", [catalogue.text_crc(db)])
            return in_use

    def cues(self, track: str) -> tuple[list[Cue], float]:
        """With the video's duration. A track that has just gone has none."""
        with self._store.catalogue() as db:
            query = "SELECT text, times, duration FROM tracks JOIN words ON words.rowid = id WHERE track = ?"
            text, times, duration = db.execute(query, [track]).fetchone() or ("", b"", 0.0)
            lines = text.split("\n")
            return [Cue(start, end, line) for (start, end), line in zip(_spans(times), lines, strict=False)], duration

    def occurrences(
        self, phrases: Sequence[str], among: Container[str], most: int | None
    ) -> dict[str, list[words.Place]]:
        """By track, the seconds where all the phrases are said close together, in the `most` likeliest tracks."""
        wanted = [*filter(None, (" ".join(words.normalised(phrase).split()) for phrase in phrases))]
        if not wanted:
            return {}
        # In double quotes, nothing of a user's text is an operator of the full-text index.
        expression = " ".join(f'"{phrase}"*' if words.takes_particles(phrase) else f'"{phrase}"' for phrase in wanted)
        joined = "FROM words JOIN tracks ON words.rowid = id"
        with self._store.catalogue() as db:

            def places(number: int) -> list[words.Place]:
                query = f"SELECT normalised, times {joined} WHERE id = ?"
                lines, times = db.execute(query, [number]).fetchone() or ("", b"")
                return stretches(words.places(wanted, lines, _spans(times)), np.inf)

            ranked = db.execute(f"SELECT id, track {joined} WHERE words MATCH ? ORDER BY rank", [expression]).fetchall()
            found = ((track, own) for number, track in ranked if track in among and (own := places(number)))
            return dict(itertools.islice(found, most))


def _spans(times: bytes) -> list[list[float]]:
    return np.frombuffer(times, "<f8").reshape(-1, 2).tolist()
