"""The tables of an index's SQLite catalogue, and the steps from each earlier format."""

import sqlite3
import zlib

import numpy as np

from caem_jax.search.ranking import as_summary

CATALOGUE = "caem-index.sqlite"
FORMAT_VERSION = 3

_TABLES = """
CREATE TABLE IF NOT EXISTS contents (
    checksum TEXT PRIMARY KEY, duration REAL, rows_crc INTEGER, summary_crc INTEGER, summary BLOB);
CREATE TABLE IF NOT EXISTS verified (checksum TEXT PRIMARY KEY, stamp TEXT);
CREATE TABLE IF NOT EXISTS files (
    folder BLOB, path BLOB, stamp TEXT, checksum TEXT, problem TEXT, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS unused (checksum TEXT PRIMARY KEY, since REAL);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS unchecked (checksum TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS dates (folder BLOB, path BLOB, stamp TEXT, date TEXT, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS texts (
    folder BLOB, path BLOB, stamp TEXT, tracks TEXT, problems TEXT, is_unheard INTEGER, PRIMARY KEY (folder, path));
CREATE TABLE IF NOT EXISTS tracks (id INTEGER PRIMARY KEY, track TEXT UNIQUE, duration REAL, times BLOB);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text, tokenize = 'unicode61 remove_diacritics 2');
CREATE TABLE IF NOT EXISTS transcripts (
    checksum TEXT PRIMARY KEY, transcriber TEXT, reached REAL, language TEXT, is_done INTEGER, cues TEXT)
"""
_STEPS_TO = {
    # Format 1 misread some videos and refused others, and its stamps went on after the size and the date.
    2: """
    INSERT OR IGNORE INTO unchecked SELECT checksum FROM contents;
    DELETE FROM files WHERE problem IS NOT NULL;
    UPDATE files SET stamp = size_and_date(stamp);
    UPDATE verified SET stamp = size_and_date(stamp)
    """,
    # Summaries were float32. A damaged one is left as it is, so that it still fails its check.
    3: """
    UPDATE contents SET summary = as_bytes(summary), summary_crc = crc(as_bytes(summary))
    WHERE summary_crc = crc(summary)
    """,
}


def bring_up_to_date(db: sqlite3.Connection) -> None:
    """In one transaction, so a kill leaves the old format whole."""
    if _version(db) >= FORMAT_VERSION:
        return
    db.create_function("size_and_date", 1, lambda stamp: " ".join(stamp.split()[:2]))
    db.create_function("as_bytes", 1, lambda summary: as_summary(np.frombuffer(summary, "<f4")).tobytes())
    db.create_function("crc", 1, zlib.crc32)
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = _version(db)  # Another process may have been first.
        for script in (_TABLES, *(script for target, script in _STEPS_TO.items() if target > version)):
            for statement in script.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]
