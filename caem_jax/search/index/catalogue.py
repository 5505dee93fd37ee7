"""An index's SQLite catalogue: its tables, the steps from each earlier format, and a new one after damage.

It holds nothing that is costly to make. Its SQL is that of SQLite 3.26, without the JSON functions.
"""

import contextlib
import itertools
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from caem_jax import files
from caem_jax.errors import CaemError, argument, quoted
from caem_jax.search.index import records, words
from caem_jax.search.index.transcript_files import Transcript, Transcripts

Result = TypeVar("Result")

CATALOGUE = "caem-index.sqlite"
SPEECH_ENCODER = "speech/encoder.json"
FORMAT_VERSION = 4

_WORDS = "CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text UNINDEXED, normalised, tokenize = 'ascii')"
_TABLES = f"""
CREATE TABLE IF NOT EXISTS contents (
    checksum TEXT PRIMARY KEY, duration REAL, rows_crc INTEGER, summary_crc INTEGER, summary BLOB);
CREATE TABLE IF NOT EXISTS files (
    folder BLOB, path BLOB, stamp TEXT, checksum TEXT, problem TEXT, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS unused (checksum TEXT PRIMARY KEY, since REAL);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS unchecked (checksum TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS dates (folder BLOB, path BLOB, stamp TEXT, date TEXT, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS texts (
    folder BLOB, path BLOB, stamp TEXT, tracks TEXT, problems TEXT, is_unheard INTEGER, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS tracks (id INTEGER PRIMARY KEY, track TEXT UNIQUE, duration REAL, times BLOB);
{_WORDS}
"""
_STEPS_TO = {
    # Format 1 misread some videos, and its stamps went on after the size and the date.
    2: """
    INSERT OR IGNORE INTO unchecked SELECT checksum FROM contents;
    UPDATE files SET stamp = size_and_date(stamp)
    """,
    # Earlier formats refused videos that can be read, misread some subtitles, and had no names for tracks.
    # Their words were in another form, with a break around each sign of Chinese.
    # Their summaries fail today's check, and so are made again from the rows.
    4: f"""
    DELETE FROM files WHERE problem IS NOT NULL;
    DROP TABLE IF EXISTS transcripts;
    DROP TABLE IF EXISTS verified;
    CREATE TEMP TABLE said AS SELECT rowid AS id, replace(text, char(8203), '') AS text FROM words;
    DROP TABLE words;
    {_WORDS};
    INSERT INTO words (rowid, text, normalised) SELECT id, text, normalised(text) FROM said;
    UPDATE texts SET stamp = stamp || ' outdated', tracks = numbered(tracks)
    """,
}
# What a new catalogue takes from a damaged one, so that no video is read again. The rest is soon made.
_SALVAGED = {
    "unchecked": "SELECT checksum FROM unchecked",
    "files": "SELECT CAST(folder AS BLOB), CAST(path AS BLOB), stamp, checksum, NULL FROM files "
    "WHERE typeof(stamp) = 'text' AND typeof(checksum) = 'text' AND folder NOT NULL AND path NOT NULL",
}
# Our SQL is sound, so even a plain error comes from the file. SQLite does not notice a changed value, but we do.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
_READING_ERRORS = (sqlite3.DatabaseError, ValueError, TypeError, LookupError)


class DamagedIndex(CaemError):
    """The catalogue was damaged and has been replaced. An update fills it again."""


def rows_record(place: files.Path, checksum: str) -> files.Path:
    """It holds the video's duration and the rows' CRC, with which the rows outlive the catalogue."""
    return place / "rows" / f"{checksum}.json"


@contextlib.contextmanager
def opened(file: files.Path) -> Iterator[sqlite3.Connection]:
    """One transaction, on a connection of its own. Values that are decoded inside it are checked for damage too."""
    try:
        try:
            with _connected(file) as db, db:
                _bring_up_to_date(db, file.parent)
                yield db
        except _READING_ERRORS as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE_CODES:
                raise
            _replace(file, f"cannot be read ({quoted(str(error))})")
            raise DamagedIndex(f"{file} could not be read, and has been replaced. Index again.") from error
    except sqlite3.DatabaseError as error:
        raise CaemError(
            f"The index in {file.parent} cannot be used ({error}). Check the free space and the permissions there, or "
            f"give another {argument('index')}."
        ) from error


def despite_damage(work: Callable[[], Result]) -> Result:
    """Repeats work that fills the catalogue. The picture and speech have one each."""
    for _ in range(2):
        with contextlib.suppress(DamagedIndex):
            return work()
    return work()


def text_crc(db: sqlite3.Connection) -> int:
    """Of all timed text and its full-text index, in which SQLite would not notice a changed byte."""
    crc = 0
    for table in ("texts", "tracks", "words_content", "words_data", "words_idx", "words_docsize"):
        for value in itertools.chain.from_iterable(db.execute(f"SELECT * FROM {table}")):
            crc = zlib.crc32(value if isinstance(value, bytes) else str(value).encode(), crc)
    return crc


def _connected(file: files.Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(file, timeout=60))


def _replace(file: files.Path, reason: str) -> None:
    with files.locked(file.with_name(f".{file.name}.lock")), files.atomic_file(file) as partial:
        with _connected(file) as old, _connected(partial) as db, db:
            _bring_up_to_date(db, file.parent)
            db.execute("REPLACE INTO notes VALUES ('version', random())")
            for table, query in _SALVAGED.items():
                with contextlib.suppress(*_READING_ERRORS):
                    for row in old.execute(query):
                        db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        records.set_aside(file, reason)


def _bring_up_to_date(db: sqlite3.Connection, place: files.Path) -> None:
    """In one transaction, so a kill leaves the old format whole."""
    if _version(db) >= FORMAT_VERSION:
        return
    db.create_function("size_and_date", 1, lambda stamp: " ".join(stamp.split()[:2]))
    db.create_function("normalised", 1, words.normalised)
    db.create_function("numbered", 1, lambda tracks: json.dumps(dict(enumerate(json.loads(tracks), 1))))
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = _version(db)  # Another process may have been first.
        if version in (2, 3):
            _move_out(db, place, version)
        for script in (_TABLES, *(script for target, script in _STEPS_TO.items() if target > version)):
            for statement in script.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _move_out(db: sqlite3.Connection, place: files.Path, version: int) -> None:
    """Writes into files what these formats held in the catalogue alone. Damage to one table spares the others."""
    query = "SELECT checksum, duration, rows_crc FROM contents WHERE checksum NOT IN (SELECT checksum FROM unchecked)"
    try:
        for checksum, *values, cues in db.execute("SELECT * FROM transcripts") if version == 3 else ():
            Transcripts(place).keep(checksum, Transcript(*values)._replace(cues=json.loads(cues)))
    finally:
        for checksum, *values in db.execute(query):
            records.write(rows_record(place, checksum), values)
        for (encoder,) in db.execute("SELECT value FROM notes WHERE name = 'speech encoder'"):
            records.write(place / SPEECH_ENCODER, json.loads(encoder))


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]
