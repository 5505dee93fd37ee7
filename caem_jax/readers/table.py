"""CSV and TSV files as spreadsheets and people write them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields
from caem_jax.readers.text import MAX_LINE_CHARACTERS, numbered_lines

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30
_VIA_HEADER = re.compile(r"^# CSV_HEADER = ")
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_TIMES = ("start", "end", "duration")


def guarded(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, but not after an apostrophe."""
    return "'" + cell if _FORMULA.match(cell) else cell


def guarded_path(cell: str) -> str:
    """As `guarded`, for a relative path, which still names the same file after "./"."""
    return re.sub(r"^(?=[=+\-@\s])", "./", cell)


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if strict else csv.QUOTE_NONE
    if strict:
        # The csv module allows spaces before a quoted cell, but not after it.
        text = re.sub(rf'(?<=[^\s"{separator}])" +(?=[{separator}\n])', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, quoting=quoting, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def find_header(
    path: files.Path, text: str, worth: Callable[[tuple[str, ...]], Any]
) -> tuple[int, str, tuple[str, ...]]:
    """The line, separator and names that are worth most as a header. Titles and comments may stand above it."""
    candidates = (
        (number, separator, tuple(cell.strip() for cell in cells))
        for number, line in itertools.islice(numbered_lines(path, text), _HEADER_WITHIN)
        for separator in _SEPARATORS
        for cells in csv.reader([_VIA_HEADER.sub("", line)], delimiter=separator, skipinitialspace=True)
        if any(cell.strip() for cell in cells)
    )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS + 1))
    return max(candidates, key=lambda candidate: worth(candidate[2]), default=(1, ",", ("1",)))


def _required_header(path: files.Path, text: str, required: Sequence[str]) -> tuple[int, str, tuple[str, ...]]:
    number, separator, names = find_header(path, text, lambda names: len({*required} & {*fields.find_roles(names)}))
    if lacking := [role for role in required if role not in fields.find_roles(names)]:
        raise CaemError(
            f"{path}, line {number}: no column for {', '.join(lacking)} in "
            f"{quoted(text.split(chr(10), number)[number - 1])}. "
            f"A table needs a header row such as: {','.join(required)}. See docs/formats.md for other layouts."
        )
    return number, separator, names


def _body(path: files.Path, text: str, header_line: int, separator: str) -> list[tuple[int, list[str]]]:
    lines = [line for _, line in numbered_lines(path, text)]
    body = "\n" * header_line + "\n".join(lines[header_line:]) + "\n"
    try:
        return list(_rows(body, separator, strict=True))
    except csv.Error as error:
        if separator == "\t":  # TSV files often have no quoting, and their quotation marks are text.
            return list(_rows(body, separator, strict=False))
        raise CaemError(
            f"{path}, line {error.args[0]}: a quotation mark is not closed. "
            'Quote the whole cell, and write "" for a mark inside it.'
        ) from None


def read_cells(
    path: files.Path, text: str, header_line: int, separator: str, names: tuple[str, ...]
) -> list[tuple[int, list[str]]]:
    """The line and the cells of each row below the header."""
    width = max(index for index, name in enumerate(names) if name) + 1
    rows = []
    for line, cells in _body(path, text, header_line, separator):
        if _is_filler(cells, names):
            continue
        if any(cells[width:]) and (len(cells) > len(names) or not names[width:]):
            raise CaemError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotation marks around a cell that holds {separator!r}."
            )
        rows.append((line, cells + [""] * (width - len(cells))))
    return rows


def read_table(path: files.Path, text: str, required: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    """Each row's place, and its cells by role. Times come as seconds, or None where blank."""
    header_line, separator, names = _required_header(path, text, required)
    roles, rows = fields.find_roles(names), read_cells(path, text, header_line, separator, names)
    _refuse_rival_columns(path, names, rows, required)

    times = {role: roles[role] for role in _TIMES if role in roles}
    mark = fields.decimal_mark(cells[index] for _, cells in rows for index, _ in times.values())
    records = []
    for line, cells in rows:
        record: dict[str, Any] = {role: unguarded(cells[index]) for role, (index, _) in roles.items()}
        for role, (index, scale) in times.items():
            try:
                record[role] = None if fields.is_blank(cells[index]) else fields.seconds(cells[index], mark, scale)
            except fields.BadValue as error:
                raise CaemError(f"{path}, line {line}, column {names[index]!r}: {error}.") from None
        records.append((f"line {line}", record))
    return records


def _is_filler(cells: list[str], names: tuple[str, ...]) -> bool:
    """Empty rows, rules, comments and repeats of the header."""
    filled = [cell for cell in cells if cell]
    if all(re.fullmatch(r"[-=:+]+", cell) for cell in filled) or filled == [name for name in names if name]:
        return True
    return cells[0].startswith("#") and len(cells) < len(names)


def _refuse_rival_columns(
    path: files.Path, names: tuple[str, ...], rows: list[tuple[int, list[str]]], required: Sequence[str]
) -> None:
    for role in {*required, "start", "end"}:
        columns = fields.rivals(names, role)
        for line, cells in rows if len(columns) > 1 else ():
            if len({cells[index] for index in columns}) > 1:
                raise CaemError(
                    f"{path}, line {line}: the columns {' and '.join(repr(names[index]) for index in columns)} "
                    f"could each be the {role}, and they differ. Rename or remove all but one."
                )
