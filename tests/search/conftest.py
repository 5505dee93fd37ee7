import contextlib
import sqlite3

import pytest

from caem_jax import Extractor


@pytest.fixture
def frames(monkeypatch):
    """Holds one item for each frame that was prepared for the encoder."""
    seen, prepare = [], Extractor.prepare
    monkeypatch.setattr(Extractor, "prepare", lambda self, picture: (seen.append(1), prepare(self, picture))[1])
    return seen


@pytest.fixture
def spoil_table():
    """Overwrites the first page of a table of an index's catalogue."""

    def spoil(index, table):
        with contextlib.closing(sqlite3.connect(index / "caem-index.sqlite")) as db:
            (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table]).fetchone()
            (size,) = db.execute("PRAGMA page_size").fetchone()
        with open(index / "caem-index.sqlite", "r+b") as file:
            file.seek((page - 1) * size)
            file.write(b"\xff" * size)

    return spoil
