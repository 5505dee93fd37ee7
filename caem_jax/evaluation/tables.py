"""A table, and its plain text, Markdown, CSV and LaTeX. Users' text stays text in each."""

import collections
import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from caem_jax.errors import aligned
from caem_jax.readers.table import guarded


class Estimate(NamedTuple):
    value: float
    deviation: float | None = None
    interval: Sequence[float] | None = None
    digits: int = 1
    is_difference: bool = False
    mark: str = ""  # of significance

    @classmethod
    def over_seeds(cls, values: Sequence[float], digits: int = 1) -> "Estimate":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, digits=digits)

    @classmethod
    def of_metric(cls, seeds: Sequence[Mapping[str, float | None]], metric: str, digits: int = 1) -> "Estimate | None":
        """None unless every seed has it."""
        values = [value for seed in seeds if (value := seed.get(metric)) is not None]
        return cls.over_seeds(values, digits) if 0 < len(values) == len(seeds) else None

    def less(self, other: "Estimate") -> "Estimate":
        """Its deviation is that of one run of each, since their seeds have nothing in common."""
        deviations = [each.deviation for each in (self, other) if each.deviation is not None]
        return Estimate(self.value - other.value, math.hypot(*deviations) if deviations else None, is_difference=True)

    def __str__(self) -> str:
        form = f"{'+' * self.is_difference}.{self.digits}f"
        text = f"{self.value:{form}}"
        if self.deviation is not None:
            text += f" ± {self.deviation:.{self.digits}f}"
        if self.interval:
            text += f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]"
        return text + self.mark


class BestEstimate(Estimate):
    """The best of its column."""


Cell = str | Estimate


def with_best_marked(rows: list[list[Cell]], columns: Iterable[int], lowest: Container[int] = ()) -> list[list[Cell]]:
    """Marks the highest score of each column, or in some the `lowest`, and those that print the same, unless all do."""
    rows = [list(row) for row in rows]
    for column in columns:
        scores = {n: cell for n, row in enumerate(rows) if isinstance(cell := row[column], Estimate)}
        sign = -1 if column in lowest else 1
        shown = {n: sign * round(score.value, score.digits) for n, score in scores.items()}
        for n, score in scores.items():
            if min(shown.values()) < shown[n] == max(shown.values()):
                rows[n][column] = BestEstimate(*score)
    return rows


_COLUMN_CHARACTERS = 70  # about what fits in one of a paper's two columns
_NAME_CHARACTERS = 12
BLOCKS = ("split", "Source")  # first columns whose values part a table into blocks
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "φ": r"$\phi$",
    "Δ": r"$\Delta$",
    "✓": r"$\surd$",
    "✗": r"$\times$",
    '"': "''",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
}


def _one_line(cell: Cell) -> str:
    return " ".join(str(cell).split())


def _markdown(cell: Cell) -> str:
    # An underscore inside a word, or brackets that no link follows, mean nothing in Markdown.
    text = re.sub(r"[\\`*<>|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))
    return f"**{text}**" if isinstance(cell, BestEstimate) else text


def latex(cell: Cell) -> str:
    if not isinstance(cell, Estimate):
        text = "".join(_LATEX.get(char, char) for char in _one_line(cell))
        return re.sub(r"\bL\\_(rlm|mlm|cl)\b", r"$L_{\1}$", text)
    text = latex(str(cell).removesuffix(cell.mark)).replace("-", "$-$")
    text = rf"\textbf{{{text}}}" if isinstance(cell, BestEstimate) else text
    return rf"{text}\rlap{{{latex(cell.mark)}}}" if cell.mark else text  # The digits stay in line.


def as_printed(name: str) -> str:
    """A metric or a split as papers spell it, such as R1@0.5 and test-ood."""
    name = re.sub(r"R@(\d+),IoU=", r"R\1@", re.sub("highlight |presence ", "", name).replace("false_", "false "))
    return re.sub(r"(?<!\bL)_", "-", re.sub(r",(\w.*)", r" (\1)", name))


def _latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _stacked(name: str) -> str:
    """A long name of a column takes two lines."""
    lines = re.split(r" (?=\(|after |rejection$)", name, maxsplit=1) if len(name) > _NAME_CHARACTERS else [name]
    return latex(name) if len(lines) == 1 else rf"\shortstack[r]{{{latex(lines[0])}\\{latex(lines[1])}}}"


def column_groups(header: Sequence[str]) -> list[tuple[str, int]]:
    """Neighbours whose names share a first line stand under it together. Each group's line and its columns."""
    uppers = (name.rpartition("\n")[0] for name in header)
    return [(upper, len(list(same))) for upper, same in itertools.groupby(uppers)]


def _latex_header(header: Sequence[str]) -> list[str]:
    spans = []
    rules = []
    first = 1
    for upper, count in column_groups(header):
        spans.append(rf"\multicolumn{{{count}}}{{c}}{{{latex(upper)}}}")
        if upper:
            rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        first += count
    lowers = _latex_row(_stacked(name.rpartition("\n")[2]) for name in header)
    return [_latex_row(spans), " ".join(rules), lowers] if rules else [lowers]


def _csv_cells(cell: Cell) -> list[object]:
    """Its value, its deviation and the ends of its interval."""
    if not isinstance(cell, Estimate):
        return [guarded(cell), "", "", ""]
    numbers = (cell.value, cell.deviation, *(cell.interval or (None, None)))
    return ["" if number is None else round(number, 4) for number in numbers]


class Table(NamedTuple):
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]  # for the author, so LaTeX has none of them
    caption: str = ""  # for a paper's reader
    reference: str = ""  # the label of the row that the caption calls the reference
    benchmark: str = ""
    is_main: bool = False  # whether it is a result, which comes first, or a detail

    def text(self, left: int = 1) -> str:
        """For a terminal, with the first `left` columns to the left."""
        names = (re.sub(", ?IoU=", " ", name).rpartition("\n") for name in self.header)
        uppers, _, lowers = zip(*names, strict=True)
        lines = [uppers, lowers] if any(uppers) else [lowers]
        return "\n".join([aligned([*lines, *(list(map(str, row)) for row in self.rows)], left), "", *self.notes])

    def markdown(self) -> str:
        rows: list[Sequence[Cell]] = [self.header, *self.rows]
        lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in rows]
        lines.insert(1, "|" + "---|" * len(self.header))
        return "\n\n".join([f"### {_markdown(self.title)}", "\n".join(lines), *map(_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """Needs the packages booktabs and graphicx. A table that is wider than its place shrinks to fit."""
        columns: list[list[Cell]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            if name == "split":
                cells = [as_printed(str(cell)) for cell in cells]
            elif name == "method":
                cells = [f"{cell} (reference)" if cell == self.reference else cell for cell in cells]
            if name != "features" and (any(cells) or not cells):  # Features go by their files' names.
                columns.append([as_printed(name), *cells])
        header, *rows = zip(*columns, strict=True)
        alignment = "".join("r" if any(isinstance(cell, Estimate) for cell in cells) else "l" for cells in columns)
        characters = sum(2 + max(len(str(cell).rpartition("\n")[2]) for cell in cells) for cells in columns)
        kind = "table" if characters <= _COLUMN_CHARACTERS else "table*"
        body = []
        for index, row in enumerate(rows):
            if index and header[0] in BLOCKS and row[0] != rows[index - 1][0]:
                body.append(r"\midrule")
            body.append(_latex_row(map(latex, row)))
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            rf"\begin{{{kind}}}",
            r"\centering\small",
            rf"\caption{{{latex(self.caption or self.title + '.')}}}",
            rf"\label{{tab:{re.sub('[^A-Za-z0-9]', '-', self.name)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *_latex_header(list(map(str, header))),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{kind}}}",
        ]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        """Numbers stay numbers: a deviation or an interval gets columns of its own."""
        columns: list[list[object]] = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            name = guarded(_one_line(title).removesuffix(" difference"))
            values, *details = zip(*map(_csv_cells, cells), strict=True) if cells else [()]
            columns.append([name, *values])
            for word, detail in zip(("sd", "low", "high"), details, strict=False):
                if any(value != "" for value in detail):
                    columns.append([f"{name} {word}", *detail])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
        return text.getvalue()


def with_notes_once(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """The tables with only the notes that are their own, and the notes that several share."""
    counts = collections.Counter(note for table in tables for note in table.notes)
    own = [table._replace(notes=[note for note in table.notes if counts[note] == 1]) for table in tables]
    return own, [note for note, count in counts.items() if count > 1]


def as_markdown(tables: Sequence[Table]) -> str:
    """Each benchmark's results, then its details, and then the notes that they share."""
    parts = []
    for benchmark, group in itertools.groupby(tables, lambda table: table.benchmark):
        own, shared = with_notes_once(sorted(group, key=lambda table: not table.is_main))
        parts += [f"## {_markdown(benchmark)}\n", *(table.markdown() for table in own)]
        parts += [f"{_markdown(note)}\n" for note in shared]
    return "\n".join(parts)
