"""The user's file of labels, which spreadsheets, other tabs and other servers may be editing too."""

import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.web.errors import Conflict, NotFound, ReadOnly
from caem_jax.web.sheet import Cells, Label, Row, Sheet

FORMAT_VERSION = 1
MAX_FILE_BYTES = 32 << 20
_ATTEMPTS = 5


class Removed(NamedTuple):
    id: str
    label: Label
    elsewhere: bool  # It was saved here, and another program has since changed or removed its row.


class _ChangedMeanwhile(Exception):
    pass


class LabelFile:
    """Each change reads the file anew, alters one row, and is on the disk when the call returns.

    A history keeps every row that was saved or deleted here. So a label can be restored even after a spreadsheet
    has saved an older copy over the file.

    Attributes:
        path: The CSV file. It is made with the first label.
        workdir: The folder beside it for the history, and for what is trained on these labels.
    """

    def __init__(self, path: files.PathLike) -> None:
        if files.is_remote(path):
            raise CaemError(f"{path} is in a bucket. Give a local file as --labels.")
        self.path = files.Path(os.path.realpath(files.absolute(path)))
        self.workdir = self.path.with_name(self.path.name + ".caem")
        self._history_file = self.workdir / "history.json"
        self._writing, self._latest = threading.Lock(), Sheet(self.path, b"")

    def read(self) -> Sheet:
        content, latest = self._content(), self._latest
        if content != latest.content:
            self._latest = latest = Sheet(self.path, content)
        return latest

    def version(self) -> str:
        """Differs after every change, by whatever program."""
        return files.digest([files.signature(path) for path in (self.path, self._history_file) if path.exists()])

    def why_read_only(self) -> str | None:
        folder = next(parent for parent in self.path.parents if parent.exists())
        for place in (self.path, folder):
            # The owner's wish counts even for root, whom os.access allows everything.
            if place.exists() and not (os.access(place, os.W_OK) and os.stat(place).st_mode & 0o222):
                return f"{place} is read-only, so labels cannot be saved. Make it writable, or give another --labels."
        return None

    def removed(self) -> list[Removed]:
        """The labels that can be restored, newest first."""
        with self._writing:
            history, rows = self._history(), self.read().rows
        return [
            Removed(name, Label(**kept["label"]), not kept["deleted"])
            for name, kept in reversed(history.items())
            if name not in rows
        ]

    def add(self, label: Label) -> str:
        """Returns the label's id. A label that the file has already is not added twice."""
        self.read().refuse_unreadable(label)
        with self._locked():
            return self._append(label, {})

    def change(self, name: str, label: Label) -> str:
        """Gives a row another label, and returns its new id. The row's other cells stay."""

        def changed(sheet: Sheet) -> bytes:
            row = self._row(sheet, name)
            before, after = sheet.cells_of(row.label), sheet.cells_of(label)
            cells = {number: cell for number, cell in after.items() if cell != before[number]}
            qid = sheet.columns.get("qid")
            if qid is not None and label.query != row.label.query and sheet.column("qid").count(row.cells[qid]) > 1:
                cells[qid] = _new_qid(sheet)  # Rows that share an id must share their query.
            return sheet.with_changed_row(row, cells)

        self.read().refuse_unreadable(label)
        with self._locked():
            history = self._history()
            history.pop(name, None)
            self._remember(history, self._rewrite(changed, label), label.id)
        return label.id

    def label(self, name: str) -> Label:
        return self._row(self.read(), name).label

    def delete(self, name: str) -> None:
        with self._locked():
            # The history comes first, so that a kill between the two writes loses nothing.
            label = self._row(sheet := self.read(), name).label
            # Equal labels are numbered in order, so the last number is the one that falls free.
            freed = [other for other, row in sheet.rows.items() if row.label == label][-1]
            self._remember(self._history(), sheet, name, deleted_as=freed)
            self._rewrite(lambda sheet: sheet.without_row(self._row(sheet, name)))

    def restore(self, name: str) -> Label:
        with self._locked():
            if not (kept := self._history().get(name)):
                raise NotFound("No removed label has this id. List the labels again.")
            self._append(label := Label(**kept["label"]), kept["cells"], name)
        return label

    def _append(self, label: Label, others: dict[str, str], name: str | None = None) -> str:
        name = name or label.id

        def appended(sheet: Sheet) -> bytes:
            if name in sheet.rows:
                return sheet.content
            kept = {number: others[key] for number, key in enumerate(_keys(sheet)) if key in others}
            cells = _needed_cells(sheet, label) | kept | sheet.cells_of(label)
            if (qid := sheet.columns.get("qid")) is not None and _is_taken(sheet, cells[qid], label):
                cells[qid] = _new_qid(sheet)
            return sheet.with_new_row(cells)

        history = self._history()
        history.pop(name, None)
        self._remember(history, self._rewrite(appended, label), label.id)
        return label.id

    def _rewrite(self, edit: Callable[[Sheet], bytes], written: Label | None = None) -> Sheet:
        """A spreadsheet takes no lock, so the edit is made again if the file has changed in the meantime."""
        for _ in range(_ATTEMPTS):
            before = self.read()
            after = Sheet(self.path, edit(before))
            if abs(len(after.rows) - len(before.rows)) > 1 or (written and written.id not in after.rows):
                raise Conflict(f"This change would not read back from {self.path}. Save the file as plain CSV first.")
            with contextlib.suppress(_ChangedMeanwhile):
                with files.atomic_file(self.path) as partial:
                    with open(partial, "wb") as file:
                        file.write(after.content)
                        file.flush()
                        os.fsync(file.fileno())  # The slow part, so it goes before the last look at the file.
                    if self.path.exists():
                        shutil.copymode(self.path, partial)
                    if self._content() != before.content:
                        raise _ChangedMeanwhile
                self._latest = after
                return after
        raise Conflict(f"Another program keeps writing {self.path}. Try again when it has finished.")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if reason := self.why_read_only():
            raise ReadOnly(reason)
        with self._writing, files.locked(self.workdir / ".labels.lock"):
            yield

    def _content(self) -> bytes:
        if not self.path.exists():
            return b""
        if not os.path.isfile(self.path) or files.size(self.path) > MAX_FILE_BYTES:
            raise CaemError(f"{self.path} is not a file of up to {MAX_FILE_BYTES >> 20} MB. Give another --labels.")
        return self.path.read_bytes()

    def _row(self, sheet: Sheet, name: str) -> Row:
        if name not in sheet.rows:
            raise Conflict(
                f"This label is no longer in {self.path.name} as it was. It has since been changed or deleted, "
                "perhaps in another tab or program, so nothing was saved. Look at the labels again."
            )
        return sheet.rows[name]

    def _history(self) -> dict[str, Any]:
        if not self._history_file.exists():
            return {}
        return files.read_versioned_json(self._history_file, FORMAT_VERSION)["rows"]

    def _remember(self, history: dict[str, Any], sheet: Sheet, name: str, deleted_as: str = "") -> None:
        row, name = sheet.rows[name], deleted_as or name
        own = sheet.cells_of(row.label)
        others = {key: cell for n, (key, cell) in enumerate(zip(_keys(sheet), row.cells, strict=False)) if n not in own}
        history.pop(name, None)
        history[name] = {"label": dataclasses.asdict(row.label), "cells": others, "deleted": bool(deleted_as)}
        files.write_json(self._history_file, {"format_version": FORMAT_VERSION, "rows": history})


def _keys(sheet: Sheet) -> list[str]:
    """The columns' names, with spaces that keep a repeated one apart."""
    return [name + " " * sheet.names[:number].count(name) for number, name in enumerate(sheet.names)]


def _needed_cells(sheet: Sheet, label: Label) -> Cells:
    """Training needs a split in every row if there is such a column, and likewise an id."""
    cells = {}
    if (split := sheet.columns.get("split")) is not None:
        same_video = (row.cells[split] for row in sheet.rows.values() if row.label.video == label.video)
        cells[split] = next(same_video, "train")
    if (qid := sheet.columns.get("qid")) is not None:
        cells[qid] = _new_qid(sheet)
    return cells


def _new_qid(sheet: Sheet) -> str:
    return str(max((int(qid) for qid in sheet.column("qid") if qid.isdecimal()), default=0) + 1)


def _is_taken(sheet: Sheet, qid: str, label: Label) -> bool:
    owners = (row.label for row in sheet.rows.values() if row.cells[sheet.columns["qid"]] == qid)
    return any((owner.video, owner.query) != (label.video, label.query) for owner in owners)
