"""A table of labels as the readers see it, in which cells and rows can change while every other byte stays."""

import codecs
import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, argument, quoted
from caem_jax.readers import annotations, fields, layouts, selection, table, text, times, units
from caem_jax.readers.documents import Document
from caem_jax.readers.units import Unit

ROLES = ("video", "start", "end", "query")
_TIMES = ("start", "end")
_FEWEST_FRACTIONS = 10  # Fewer labels may well all lie in a video's first second.


class SheetOptions(NamedTuple):
    """How the file is read, as for `read_annotations`."""

    fields: str = ""
    unit: str = ""
    encoding: str = ""


class Label(NamedTuple):
    video: str  # as the file names it, which is usually its path in the folder
    start: float
    end: float
    query: str


@functools.lru_cache(maxsize=1 << 17)
def id_of(label: Label) -> str:
    """From the values alone, so it survives sorting, and an edit made elsewhere cannot pass unnoticed."""
    return files.digest([label.video, float(label.start), float(label.end), label.query])


def ids_of(labels: Iterable[Label]) -> Iterator[str]:
    """A repeated label's ends in -2, -3 and so on."""
    seen: dict[Label, int] = collections.defaultdict(int)
    for label in labels:
        seen[label] += 1
        yield id_of(label) if seen[label] == 1 else f"{id_of(label)}-{seen[label]}"


class SheetRow(NamedTuple):
    id: str
    label: Label  # In a row that holds none, the span is empty.
    read: layouts.Row | fields.BadValue
    place: table.TableRow
    raw: bytes  # without its line end

    @property
    def is_label(self) -> bool:
        return self.label.start < self.label.end

    def fault(self, duration: float = math.nan) -> str:
        """Why training would leave it out, if it would."""
        if isinstance(self.read, fields.BadValue):
            return str(self.read)
        return annotations.why_unusable(self.read, duration)


class Edit(NamedTuple):
    """Changes a row, or adds one if there is no `row`, or deletes it if there is no `label`."""

    row: SheetRow | None
    label: Label | None = None
    raw: bytes = b""
    line: int = 0  # where a new row goes, if not below the last


def guarded_cell(role: str, value: str) -> str:
    """A label's video or query, so that no spreadsheet runs it and the readers get it back."""
    return table.guarded_path(value) if role == "video" else table.guarded(value)


class Sheet:
    """One version of the file. Rows that an `earlier` version had too are not read again.

    Attributes:
        rows: Every row, by id, in the file's order.
        columns: The column of each role.
        form: The bytes of a row mean the same in two sheets of one form.
    """

    def __init__(self, path: files.Path, content: bytes, options: SheetOptions, earlier: "Sheet | None" = None) -> None:
        self.path = path
        self.content = content
        self.options = options
        text.refuse_other_formats(path, content)
        file = text.decode(path, content, options.encoding)
        self.encoding = file.encoding
        self.notes = file.notes
        self._codec = _without_mark(file.encoding, content)
        if not file.content.strip():
            content += f"{','.join(ROLES)}\n".encode(self._codec)
            file = text.decode(path, content, file.encoding)
        self._pieces = _lines_and_ends(content, self._codec)

        self._given = selection.parse_fields(options.fields, layouts.ROLES)
        document = layouts.open_document(file, self._given)
        if document.table is None or not document.table.header_line:
            raise _not_labels(path, "it is no table with a header")
        self._table = document.table
        self.form = files.digest([self._codec, self._table.dialect, self._table.columns])
        self._read_header(document)
        self._read_rows(document, earlier)

    def _read_header(self, document: Document) -> None:
        """Asks the reader where it would look in a new row."""
        names = self._table.columns
        blank = dataclasses.replace(document, root=[dict.fromkeys(names, "")], places=["the header"])
        try:
            found = layouts.select(blank, self._given)
        except CaemError as error:
            raise _not_labels(self.path, str(error).removeprefix(f"{self.path}: ").rstrip(".")) from None
        (self._blank,) = found.records
        self.columns = {role: name for role, name in self._blank.names.items() if name in names}
        if lacking := [role for role in ROLES if role not in self.columns]:
            raise _not_labels(self.path, f"it has no column for {', '.join(lacking)}")
        self._clock = times.TimeReader(found, Unit.parse(self.options.unit))
        if self._clock.unit.relative:
            raise CaemError(f"Labels cannot be saved as shares of a video. Convert {self.path} to seconds first.")
        timed = [names.index(self.columns[role]) for role in (*_TIMES, "duration") if role in self.columns]
        self._times = [row.cells[index] for row in self._table.rows for index in timed]
        self._clock.mark = fields.decimal_mark(self._times)

    def _read_rows(self, document: Document, earlier: "Sheet | None") -> None:
        raws = [b"".join(self._pieces[2 * row.line - 2 : 2 * row.last_line - 1]) for row in self._table.rows]
        known = {}
        if earlier and (earlier.form, earlier._clock.mark) == (self.form, self._clock.mark):
            known = {row.raw: (row.label, row.read) for row in earlier.rows.values()}
        if new := [number for number, raw in enumerate(raws) if raw not in known]:
            part = dataclasses.replace(
                document, root=[document.root[n] for n in new], places=[document.places[n] for n in new]
            )
            for number, record in zip(new, layouts.select(part, self._given).records, strict=True):
                known[raws[number]] = self._read_row(record)
        placed = zip(ids_of(known[raw][0] for raw in raws), self._table.rows, raws, strict=True)
        self.rows: dict[str, SheetRow] = {name: SheetRow(name, *known[raw], place, raw) for name, place, raw in placed}

    def _read_row(self, record: selection.Record) -> tuple[Label, layouts.Row | fields.BadValue]:
        try:
            read, *others = layouts.rows_of(record, self._clock)
            if others or len(read.windows) > 1:
                raise fields.BadValue("it holds several moments. Give each a row of its own")
        except fields.BadValue as error:
            video = record.values["video"]
            return Label(video.removeprefix("./") if isinstance(video, str) else "", 0, 0, ""), error
        start, end = read.windows[0] if read.windows and read.sentence else (0, 0)
        return Label(read.video.removeprefix("./"), start, end, read.sentence), read

    def cells(self, row: SheetRow) -> dict[str, str]:
        return dict(zip(self._table.columns, row.place.cells, strict=False))

    def doubt_about_times(self, durations: Sequence[float], trusted: Iterable[Label]) -> str | None:
        """Why a new time could come to stand among times of another unit or decimal mark.

        `durations` are those of each label's video, or NaN. The `trusted` labels were saved in the right unit.
        """
        if unsure := next((row for row in self.rows.values() if isinstance(row.read, fields.AmbiguousNumber)), None):
            return f"{self.path.name}, line {unsure.place.line}, {unsure.read}."
        labels = [row.label for row in self.rows.values() if row.is_label]
        ends = np.array([label.end for label in labels], float)
        lengths = np.array(durations, float)
        doubt = units.doubt_about(ends, lengths)
        if doubt is None or self.options.unit:
            return None
        if doubt.likely == "fraction":
            is_strong = len(set(labels).difference(trusted)) >= _FEWEST_FRACTIONS
        else:  # Another unit shows in most labels, and a slip of the hand in a few.
            is_most = np.sum(ends > units.FAR_PAST * lengths) > np.sum(lengths > 0) / 2
            is_strong = is_most and (doubt.certain or doubt.likely == "ms")
        return f"{self.path.name}: {doubt.message()}" if is_strong else None

    def check_query_ids(self) -> None:
        """Raises what `read_annotations` would, where two queries share an id."""
        read = [(row.read, f"line {row.place.line}") for row in self.rows.values() if "qid" in self.columns]
        named = [row._replace(place=place) for row, place in read if isinstance(row, layouts.Row)]
        if all(row.qid is not None for row in named):
            annotations.merge_repeated_ids(self.path, named)

    def written(self, label: Label, others: Mapping[str, str], old: Label | None = None, raw: bytes = b"") -> bytes:
        """The bytes of a row with this label, and with `others` in their columns.

        Given the bytes of a row that holds the label `old`, all else in them stays.
        """
        dialect = self._table.dialect
        columns = self._table.columns
        changes = {name: self._cell(value) for name, value in others.items() if name in columns}
        for role in ROLES:
            if old is None or getattr(label, role) != getattr(old, role):
                changes[self.columns[role]] = self._label_cell(role, getattr(label, role), raw)
        lacking = max(map(columns.index, changes), default=0) + 1 if old else len(columns)
        lacking -= len(dialect.locate(raw.decode(self._codec)))
        raw += self._encoded(dialect.separator * lacking)
        line = raw.decode(self._codec)
        for name, cell in reversed(list(zip(columns, dialect.locate(line), strict=False))):
            if name in changes:
                start, end = (len(self._encoded(line[:at])) for at in cell.span("cell"))
                keeps_quotes = cell["cell"].startswith('"') and not changes[name].startswith('"')
                new = dialect.written(changes[name], quote=True) if keeps_quotes else changes[name]
                raw = raw[:start] + self._encoded(new) + raw[end:]
        return raw

    def _cell(self, value: str) -> str:
        # A spreadsheet may split at another separator than the file's, and run what follows as a formula.
        return self._table.dialect.written(value, quote=re.search(r"[,;\t]", value) is not None)

    def _label_cell(self, role: str, value: str | float, raw: bytes) -> str:
        """A time is written like the one that it replaces, or else like the last in its column."""
        if isinstance(value, str):
            return self._cell(guarded_cell(role, value))
        dialect = self._table.dialect
        raw = raw or next((row.raw for row in reversed(self.rows.values()) if row.is_label), b"")
        cells = dict(zip(self._table.columns, dialect.values(dialect.locate(raw.decode(self._codec))), strict=False))
        sample = cells.get(self.columns[role], "")
        # Where no number shows the decimal mark, a semicolon does: spreadsheets that write commas use it.
        seen = re.search("[.,]", "".join(self._times))
        mark = self._clock.mark or (seen[0] if seen else "," if dialect.separator == ";" else ".")
        with fields.at(self.path, "a new time"):
            scale = self._clock.unit_of(self._blank, role).scale or 1.0
        return dialect.written(fields.written_like(sample, value, mark, scale))

    def can_hold(self, words: str) -> bool:
        return words.encode(self._codec, "ignore").decode(self._codec) == words

    def _encoded(self, words: str) -> bytes:
        try:
            return words.encode(self._codec)
        except UnicodeEncodeError as error:
            letters = quoted(words[error.start : error.end])
            raise CaemError(
                f"{self.path.name} is read as {self.encoding}, which cannot hold {letters}, so nothing was saved. "
                "Save the file as UTF-8 in a spreadsheet or an editor, and try again."
            ) from None

    def edited(self, edits: Sequence[Edit]) -> "tuple[Sheet, list[SheetRow | None]]":
        """The next version, and each edit's row in it. It is refused unless it reads back as it was meant."""
        pieces = list(self._pieces)
        for edit in edits:
            if edit.row:
                self._replace(pieces, edit.row.place, edit.raw)
        meant: dict[tuple[int, int], Label | None] = {(row.place.line, -1): row.label for row in self.rows.values()}
        places = []
        for number, edit in enumerate(edits):
            place = (edit.row.place.line, -1) if edit.row else (self._line_above(edit.line), number)
            if not edit.row:
                pieces[2 * place[0] - 2] += self._line_end(place[0]) + edit.raw
            meant[place] = edit.label
            places.append(place)
        expected = sorted((place, label) for place, label in meant.items() if label)
        content = b"".join(pieces)
        if self._codec == "utf-8" and self.content.isascii() and not content.isascii():
            content = codecs.BOM_UTF8 + content  # Else Excel takes it for its own code page, and adds rows in that.
        try:
            after = Sheet(self.path, content, self.options._replace(encoding=self.encoding), self)
        except CaemError as error:
            raise self._spoilt(f"the file could not be read ({error})") from None
        if len(after.rows) != len(expected):
            raise self._spoilt("it would have another number of rows")
        found = {}
        for (place, label), row in zip(expected, after.rows.values(), strict=True):
            if not _is_alike(row.label, label):
                raise self._spoilt(f"line {row.place.line} would be read otherwise")
            found[place] = row
        return after, [found.get(place) for place in places]

    def _spoilt(self, how: str) -> CaemError:
        return CaemError(
            f"Nothing was saved to {self.path.name}, since after this change {how}. "
            "Use plain words in a sentence, and one decimal mark in the file."
        )

    def _replace(self, pieces: list[bytes], row: table.TableRow, raw: bytes) -> None:
        first = 2 * row.line - 2
        last = 2 * row.last_line - 2
        if not raw and self._pieces[last + 1 : -1]:
            last += 1
        elif not raw:  # The file's last line has no end of its own to take along.
            first -= 1
        pieces[first : last + 1] = [raw] + [b""] * (last - first)

    def _line_above(self, line: int) -> int:
        lowest = self._table.header_line
        ends = [lowest, *(row.last_line for row in self._table.rows if not line or row.line < line)]
        return max(ends[-1], min(line - 1, len(self._pieces) // 2 - 1))

    def _line_end(self, line: int) -> bytes:
        ends = self._pieces[1:-1:2]
        own_or_headers = ends[line - 1 : line] or ends[self._table.header_line - 1 :]
        return own_or_headers[0] if own_or_headers else self._encoded("\n")


def _not_labels(path: files.Path, reason: str) -> CaemError:
    return CaemError(
        f"{path} is not a table of labels: {reason}. Give a new file as {argument('labels')}, or a CSV file with the "
        f"header {','.join(ROLES)}."
    )


def _is_alike(read: Label, meant: Label) -> bool:
    """A time in minutes or in frames has been rounded."""
    return read == meant or (
        (read.video, read.query) == (meant.video, meant.query) and math.dist(read[1:3], meant[1:3]) < 1e-4
    )


def _without_mark(encoding: str, content: bytes) -> str:
    """The codec that takes the file's byte order mark as text, and adds none."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        return name + ("-be" if content.startswith("\ufeff".encode(f"{name}-be")) else "-le")
    return name


def _lines_and_ends(content: bytes, codec: str) -> list[bytes]:
    """Lines and their ends in turn, and last any padding. They are cut from the bytes, since encoding a text again
    can give other bytes, as in Shift JIS."""
    pieces = re.split(f"({text.LINE_END.pattern})", content.decode(codec).rstrip("\x00\x1a"))
    edges = itertools.accumulate((len(piece.encode(codec)) for piece in pieces), initial=0)
    return [content[start:end] for start, end in itertools.pairwise([*edges, None])]
