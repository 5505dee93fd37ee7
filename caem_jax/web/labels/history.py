"""What is remembered beside a file of labels: the rows that were saved or deleted here, and the changes to undo."""

import contextlib
import dataclasses
import json
import unicodedata
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, model_validator

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.sheet import Label

Content = TypeVar("Content", bound=BaseModel)


@dataclasses.dataclass(frozen=True)
class LabelRecord:
    """A row as it once was."""

    label: Label
    footage: str | None = None
    cells: dict[str, str] = dataclasses.field(default_factory=dict)  # of its other columns
    raw: str = ""  # its bytes in hexadecimal, which hold in a sheet of this `form`
    form: str = ""
    line: int = 0
    fate: Literal["saved", "dismissed", "deleted"] = "saved"  # Dismissed: the user knows that it has left the file.
    twin: bool = False  # It was deleted beside an equal row, so finding that one does not mean that it is back.


class UndoStep(NamedTuple):
    """One row before and after a change."""

    before: LabelRecord | None
    after: LabelRecord | None


class History(BaseModel):
    """What history.json holds. Everything is oldest first."""

    format_version: int = 2
    kept: list[LabelRecord] = []
    changes: list[list[UndoStep]] = []
    moves: list[tuple[str, str, int]] = []  # the old name, the new one and the number of rows, until dismissed

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """It held the rows under their ids, and no changes."""
        if stored.get("format_version") != 1:
            return stored
        twins = {name.partition("-")[0] for name in stored["rows"] if "-" in name}
        kept = [
            {
                "label": row["label"] | {"video": unicodedata.normalize("NFC", row["label"]["video"])},
                "cells": row["cells"],
                "fate": "deleted" if row["deleted"] else "saved",
                "twin": name.partition("-")[0] in twins,
            }
            for name, row in stored["rows"].items()
        ]
        return {"kept": kept}


class JsonFile(Generic[Content]):
    """A file beside the labels. It is parsed again only when it has changed, and set aside if it is damaged."""

    def __init__(self, path: files.Path, kind: type[Content]) -> None:
        self.path = path
        self._kind = kind
        self._content = kind()
        self._data: bytes | None = None

    def read(self) -> Content:
        data = self.path.read_bytes() if self.path.exists() else None
        if data != self._data:
            self._content = self._kind() if data is None else self._parsed(data)
            self._data = data if self.path.exists() else None
        return self._content

    def _parsed(self, data: bytes) -> Content:
        empty = self._kind()
        try:
            stored = json.loads(data)
            if stored["format_version"] > empty.model_dump()["format_version"]:
                raise CaemError(f"{self.path} has a newer format than this caem-jax reads. Upgrade caem-jax.")
            return self._kind.model_validate(stored)
        except (ValueError, LookupError, TypeError, AttributeError):
            with contextlib.suppress(OSError):  # Where it cannot be moved, it cannot be replaced either.
                self.path.rename(self.path.with_name(f"{self.path.name}.{files.digest_bytes(data)[:8]}.damaged"))
            return empty

    def hold(self, content: Content) -> None:
        """For as long as the file stays as it is, such as where nothing can be written."""
        self._content = content

    def write(self, content: Content) -> None:
        data = content.model_dump_json().encode()
        files.write_bytes(self.path, data, private=True)
        self._content = content
        self._data = data
