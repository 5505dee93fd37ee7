"""The timed text of videos in the catalogue: which tracks each file has, their cues, and where words occur in them.

A track is known by the checksum of its cues. It is one document of the full-text index, with a line for each cue, so
that a phrase is found across cues too.
"""

import json
import os
import re
import sqlite3
import unicodedata
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from caem_jax import files
from caem_jax.readers.cues import Cue
from caem_jax.search.catalogue import accents_apart
from caem_jax.search.ranking import stretches
from caem_jax.search.store import Store

NEAR_WORDS = 30  # the most that may lie between the phrases of one query
# Thai, Japanese and Chinese have no spaces. With a break around each sign, a word of theirs is found as a phrase.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_BREAK = "\u200b"
_HIT = re.compile("\x01[^\x02]*\x02")
_CONTROL = re.compile("[\x00-\x1f\ud800-\udfff]")


class FileText(NamedTuple):
    """What a video says, as its file, its subtitles and its transcript were at `stamp`."""

    stamp: str  # It begins with the video's checksum.
    tracks: list[str]
    problems: dict[str, str]  # by the path of the file that cannot be read
    is_unheard: bool  # It has sound, and neither subtitles nor a whole transcript.


def _searchable(text: str) -> str:
    return _UNSPACED.sub(rf"{_BREAK}\g<0>{_BREAK}", _CONTROL.sub(" ", accents_apart(text)))


class Tracks:
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = os.fsencode(folder)
        self._read: tuple[object, dict[str, FileText]] = (object(), {})

    def by_path(self) -> dict[str, FileText]:
        """A file that names an unknown track is left out, and so read again."""
        version = self._store.version()
        if version != self._read[0]:
            with self._store.catalogue() as db:
                query = "SELECT path, stamp, tracks, problems, is_unheard FROM texts WHERE folder = ?"
                texts = {
                    os.fsdecode(path): FileText(stamp, json.loads(tracks), json.loads(problems), bool(is_unheard))
                    for path, stamp, tracks, problems, is_unheard in db.execute(query, [self._folder])
                }
                known = {track for (track,) in db.execute("SELECT track FROM tracks")}
                sound = {path: text for path, text in texts.items() if known.issuperset(text.tracks)}
            self._read = (version, sound)
        return self._read[1]

    def record(
        self,
        path: str,
        stamp: str,
        duration: float,
        tracks: Sequence[Sequence[Cue]],
        problems: dict[str, str],
        is_unheard: bool,
    ) -> None:
        named = {files.digest([round(duration), cues]): cues for cues in tracks}
        with self._store.catalogue(write=True) as db:
            for track, cues in named.items():
                times = np.array([cue[:2] for cue in cues], "<f8").tobytes()
                added = db.execute("INSERT OR IGNORE INTO tracks VALUES (NULL, ?, ?, ?)", [track, duration, times])
                if added.rowcount:
                    lines = "\n".join(_searchable(cue.text) for cue in cues)
                    db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", [added.lastrowid, lines])
            values = [self._folder, os.fsencode(path), stamp, json.dumps([*named]), json.dumps(problems), is_unheard]
            db.execute("REPLACE INTO texts VALUES (?, ?, ?, ?, ?, ?)", values)

    def prune(self) -> set[str]:
        """Forgets the text of files that have gone, and gives the tracks that remain in any folder."""
        with self._store.catalogue() as db:
            db.execute("DELETE FROM texts WHERE (folder, path) NOT IN (SELECT folder, path FROM files)")
            in_use = {track for (tracks,) in db.execute("SELECT tracks FROM texts") for track in json.loads(tracks)}
            unused = [[number] for number, track in db.execute("SELECT id, track FROM tracks") if track not in in_use]
            db.executemany("DELETE FROM words WHERE rowid = ?", unused)
            db.executemany("DELETE FROM tracks WHERE id = ?", unused)
            return {track for (track,) in db.execute("SELECT track FROM tracks")}

    def cues(self, track: str) -> tuple[list[Cue], float]:
        """With the video's duration. A track that has just gone has none."""
        with self._store.catalogue() as db:
            query = "SELECT text, times, duration FROM tracks JOIN words ON words.rowid = id WHERE track = ?"
            text, times, duration = db.execute(query, [track]).fetchone() or ("", b"", 0.0)
            lines = unicodedata.normalize("NFC", text.replace(_BREAK, "")).split("\n")
            return [Cue(start, end, line) for (start, end), line in zip(_spans(times), lines, strict=False)], duration

    def occurrences(
        self, phrases: Sequence[str], among: Container[str], most: int | None
    ) -> dict[str, list[tuple[float, float]]]:
        """By track, the seconds where all the phrases are said close together, in the `most` likeliest tracks."""
        # In double quotes, nothing of a user's text is an operator of the full-text index.
        terms = " ".join('"{}"'.format(_searchable(phrase).replace('"', " ")) for phrase in phrases)
        expression = f"NEAR({terms}, {NEAR_WORDS})"
        with self._store.catalogue() as db:
            query = "SELECT id, track FROM words JOIN tracks ON words.rowid = id WHERE words MATCH ? ORDER BY rank"
            found = [row for row in db.execute(query, [expression]) if row[1] in among]
            return {track: _places(db, expression, number) for number, track in found[:most]}


def _spans(times: bytes) -> list[list[float]]:
    return np.frombuffer(times, "<f8").reshape(-1, 2).tolist()


def _places(db: sqlite3.Connection, expression: str, number: int) -> list[tuple[float, float]]:
    query = "SELECT highlight(words, 0, char(1), char(2)), times FROM words JOIN tracks ON words.rowid = id"
    found = db.execute(f"{query} WHERE words MATCH ? AND words.rowid = ?", [expression, number]).fetchone()
    marked, times = found or ("", b"")
    spans = _spans(times)
    places = []
    line = 0
    counted_to = 0
    for hit in _HIT.finditer(marked):
        line += marked.count("\n", counted_to, hit.start())
        counted_to = hit.start()
        last = line + hit[0].count("\n")
        places.append((spans[line][0], max(end for _, end in spans[line : last + 1])))
    return stretches(places, np.inf)
