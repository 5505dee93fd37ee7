"""A CSV file of labels, in which one row can change while every other line keeps its bytes."""

import codecs
import collections
import csv
import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Mapping

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields, layouts, table, text

ROLES = ("video", "start", "end", "query")
Cells = dict[int, str]  # by the number of the column

_LINE = re.compile(r"[^\r\n]*(?:\r\r\n|\r\n|\r|\n)|[^\r\n]+")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf_32_le",
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
}


def shown(path: files.PathLike) -> str:
    """A path as valid text, spelt as in a feature file even where its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


@dataclasses.dataclass(frozen=True)
class Label:
    """`video` is the video's name as the file gives it, which is usually its path in the folder."""

    video: str
    start: float
    end: float
    query: str

    @property
    def id(self) -> str:
        """From the values alone, so it survives sorting, and an edit made elsewhere cannot pass unnoticed."""
        return files.digest([self.video, float(self.start), float(self.end), self.query])


@dataclasses.dataclass(frozen=True)
class Row:
    label: Label
    line: int  # from 0
    cells: list[str]


class Sheet:
    """One version of the file. The methods that change it return the bytes of the next.

    Attributes:
        rows: The rows that hold a label, by id, in the file's order. A repeated label's id ends in -2, -3 and so on.
        unread: The lines, from 1, of the other rows. They are kept as they are.
    """

    def __init__(self, path: files.Path, content: bytes) -> None:
        self._path, self.content = path, content
        self._encoding, whole = _decoded(path, content)
        if not whole.strip("\ufeff \t\r\n"):
            whole = ",".join(ROLES) + "\n"
        self._lines = _LINE.findall(whole)
        ending = re.search(r"\r\n|\r|\n", whole)
        self._ending = ending[0] if ending else "\n"
        plain = "\n".join(line.rstrip("\r\n") for line in self._lines).replace("\ufeff", "")
        self._header, self._separator, self.names = table.find_header(
            path, plain, lambda names: len(fields.names_by_role(names).keys() & ROLES)
        )
        self.columns = {role: self.names.index(name) for role, name in fields.names_by_role(self.names).items()}
        if lacking := [role for role in ROLES if role not in self.columns]:
            raise CaemError(
                f"{path} is not a table of labels, since it has no column for {', '.join(lacking)}. "
                f"Give a new file as --labels, or a CSV file with the header {','.join(ROLES)}."
            )
        if "id" in self.columns:
            self.columns.setdefault("qid", self.columns["id"])
        self._cells = table.read_cells(path, plain, self._header, self._separator, self.names)
        times = (cells[self.columns[role]] for _, cells in self._cells for role in ("start", "end"))
        self._mark = fields.decimal_mark(times)
        self.rows: dict[str, Row] = {}
        self.unread: list[int] = []
        self._read_rows()

    def _read_rows(self) -> None:
        seen: collections.Counter[str] = collections.Counter()
        for line, cells in self._cells:
            video, query = (cells[self.columns[role]] for role in ("video", "query"))
            try:
                start, end = (
                    fields.seconds(cells[self.columns[role]], self._mark, self._scale(role))
                    for role in ("start", "end")
                )
            except fields.BadValue:
                start = end = 0.0
            if not (video and query and start < end):
                self.unread.append(line)
                continue
            label = Label(video.removeprefix("./"), start, end, table.unguarded(" ".join(query.split())))
            seen[name := label.id] += 1
            self.rows[name if seen[name] == 1 else f"{name}-{seen[name]}"] = Row(label, line - 1, cells)

    def cells_of(self, label: Label) -> Cells:
        """A spreadsheet would run a cell that starts like a formula, so such a cell gets a harmless start."""
        values = {
            "video": table.guarded_path(label.video),
            "query": table.guarded(label.query),
            "start": self._time(label.start, "start"),
            "end": self._time(label.end, "end"),
        }
        return {self.columns[role]: value for role, value in values.items()}

    def column(self, role: str) -> list[str]:
        return [cells[self.columns[role]] for _, cells in self._cells]

    def with_new_row(self, cells: Mapping[int, str]) -> bytes:
        lines = list(self._lines)
        if not lines[-1].endswith(("\r", "\n")):
            lines[-1] += self._ending
        return self._encoded([*lines, self._line([cells.get(number, "") for number in range(len(self.names))])])

    def with_changed_row(self, row: Row, changes: Mapping[int, str]) -> bytes:
        cells, after = self._record(row)
        cells += [""] * (len(self.names) - len(cells))
        line = self._line([changes.get(number, cell) for number, cell in enumerate(cells)])
        return self._encoded([*self._lines[: row.line], line, *self._lines[after:]])

    def without_row(self, row: Row) -> bytes:
        return self._encoded(self._lines[: row.line] + self._lines[self._record(row)[1] :])

    def refuse_unreadable(self, label: Label) -> None:
        """A few texts look like another format, such as a JSON list. One of them must not spoil the file."""
        cells = self.cells_of(label)
        with tempfile.TemporaryDirectory() as folder:
            sample = files.absolute(folder) / "sample.csv"
            sample.write_text(self._line([self.names[n] for n in cells]) + self._line(list(cells.values())))
            try:
                read = [(row.sentence, bool(row.windows)) for row in layouts.read_rows(sample)]
            except CaemError:
                read = []
        if read != [(label.query, True)]:
            raise CaemError(f"Training could not read {quoted(label.query)} back from a CSV file. Use plain words.")

    def _scale(self, role: str) -> float:
        return fields.scale_of(self.names[self.columns[role]])

    def _time(self, seconds: float, role: str) -> str:
        number = f"{seconds / self._scale(role):.8f}".rstrip("0").rstrip(".")
        if len(number.partition(".")[2]) == 3:  # 1,234 could be a thousand and more.
            number += "0"
        return number.replace(".", self._mark or ".")

    def _record(self, row: Row) -> tuple[list[str], int]:
        """The row's cells with their spaces, and the line after it. A quoted cell may span lines."""
        lines = itertools.islice(self._lines, row.line, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        return next(reader), row.line + reader.line_num

    def _line(self, cells: list[str]) -> str:
        # A spreadsheet may split at another separator than the file's, so a cell that holds any of them is quoted.
        plain = rf'[^,;\t"\r\n{self._separator}]*'
        written = (cell if re.fullmatch(plain, cell) else '"' + cell.replace('"', '""') + '"' for cell in cells)
        return self._separator.join(written) + self._ending

    def _encoded(self, lines: list[str]) -> bytes:
        try:
            return "".join(lines).encode(self._encoding)
        except UnicodeEncodeError:  # Windows-1252 lacks most scripts. The mark tells spreadsheets of the change.
            return "".join(lines).encode("utf_8_sig")


def _decoded(path: files.Path, content: bytes) -> tuple[str, str]:
    """The encoding and the text. A byte order mark stays in the text, so that it is written again."""
    marked = next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)
    encoding = marked or text.encoding_of(content)
    try:
        return encoding, content.decode(encoding)
    except UnicodeDecodeError:
        raise CaemError(f"{path} is not a text file. Give a CSV file as --labels, saved as UTF-8.") from None
