"""CSV and TSV files as spreadsheets and people write them, and where in the text each row and each cell lies."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.text import numbered_lines

Worth = Callable[[tuple[str, ...]], Any]  # of a row as the header. The highest wins, and the first among equals

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30
_VIA_HEADER = "# CSV_HEADER = "
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_RULE = re.compile(r"[-=:+]*")


class BadQuotes(ValueError):
    pass


class Dialect(NamedTuple):
    separator: str
    quotes: bool = True  # False for a TSV file whose quotation marks are text

    def locate(self, text: str, at: int = 0) -> list[re.Match[str]]:
        """The cells of the row that starts at `at`. Each one's group "cell" leaves out the spaces around it."""
        cells = []
        while cell := _cell_pattern(self).match(text, at):
            cells.append(cell)
            if not text.startswith(self.separator, cell.end()):
                return cells
            at = cell.end() + 1
        raise BadQuotes

    def values(self, cells: Sequence[re.Match[str]]) -> list[str]:
        texts = (cell["cell"] for cell in cells)
        return [(text[1:-1].replace('""', '"') if self.quotes and text[:1] == '"' else text).strip() for text in texts]

    def written(self, value: str, quote: bool = False) -> str:
        if self.quotes and (quote or re.search(rf'["\r\n{self.separator}]', value)):
            return '"' + value.replace('"', '""') + '"'
        return value


@functools.cache
def _cell_pattern(dialect: Dialect) -> re.Pattern[str]:
    ends = rf"{dialect.separator}\r\n"
    plain = rf"(?: *[^{ends} ]++)*+"
    cell = rf'"(?:[^"]++|"")*+"|(?!"){plain}' if dialect.quotes else plain
    return re.compile(rf"[ \ufeff]*+(?P<cell>{cell}) *+(?![^{ends}])")


class TableRow(NamedTuple):
    line: int  # from 1
    last_line: int  # A quoted cell may span lines.
    cells: list[str]


class CsvTable(NamedTuple):
    dialect: Dialect
    header_line: int
    columns: tuple[str, ...]  # Spaces keep a repeated name apart, and do not change the role that it spells.
    rows: list[TableRow]


def guarded(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, but not after an apostrophe."""
    return "'" + cell if _FORMULA.match(cell) else cell


def guarded_path(cell: str) -> str:
    """As `guarded`, for a relative path, which still names the same file after "./"."""
    return re.sub(r"^(?=[=+\-@\s])", "./", cell)


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_table(path: files.Path, text: str, worth: Worth, headed: bool = True) -> CsvTable:
    """Titles and comments may stand above the header. Without one, the columns are named by their positions."""
    lines = [line for _, line in numbered_lines(path, text)]
    blank = (1, Dialect(","), ("1",))
    header_line, dialect, names = max(_headers(lines), key=lambda header: worth(header[2]), default=blank)
    if not headed:
        header_line = 0
        names = tuple(f"[{index}]" for index in range(len(names)))
    try:
        body = list(_rows(path, text, lines, header_line, dialect))
    except CaemError:
        if dialect.separator != "\t":
            raise
        dialect = Dialect("\t", quotes=False)
        body = list(_rows(path, text, lines, header_line, dialect))

    filled = [name for name in names if name]
    width = max(index for index, name in enumerate(names) if name) + 1
    rows = [row for row in body if not _is_filler(row.cells, filled, len(names))]
    for line, _, cells in rows:
        if any(cells[width:]) and (len(cells) > len(names) or not names[width:]):
            raise CaemError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotation marks around a cell that holds {dialect.separator!r}."
            )
        cells += [""] * (width - len(cells))
    repeats: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return CsvTable(dialect, header_line, tuple(name + " " * next(repeats[name]) for name in names), rows)


def _headers(lines: list[str]) -> Iterator[tuple[int, Dialect, tuple[str, ...]]]:
    for (number, line), separator in itertools.product(enumerate(lines[:_HEADER_WITHIN], 1), _SEPARATORS):
        for dialect in (Dialect(separator), Dialect(separator, quotes=False)):
            with contextlib.suppress(BadQuotes):
                names = tuple(dialect.values(dialect.locate(line.removeprefix(_VIA_HEADER))))
                if any(names):
                    yield number, Dialect(separator), names
                break


def _rows(path: files.Path, text: str, lines: list[str], after: int, dialect: Dialect) -> Iterator[TableRow]:
    starts = list(itertools.accumulate((len(line) + 1 for line in lines), initial=0))
    while after < len(lines):
        if '"' not in lines[after]:  # Most rows, and several times as fast.
            row = TableRow(after + 1, after + 1, [cell.strip() for cell in lines[after].split(dialect.separator)])
        else:
            try:
                cells = dialect.locate(text, starts[after])
            except BadQuotes:
                raise CaemError(
                    f"{path}, line {after + 1}: a quotation mark is not closed. "
                    'Quote the whole cell, and write "" for a mark inside it.'
                ) from None
            row = TableRow(
                after + 1, after + 1 + text.count("\n", starts[after], cells[-1].end()), dialect.values(cells)
            )
        yield row
        after = row.last_line


def _is_filler(cells: list[str], header: list[str], width: int) -> bool:
    """Empty rows, rules, comments and repeats of the header."""
    if _RULE.fullmatch("".join(cells)) or list(filter(None, cells)) == header:
        return True
    return cells[0].startswith("#") and len(cells) < width
