"""A table, and its Markdown, CSV, LaTeX and HTML. Users' text stays text in each."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import jinja2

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

    def __str__(self) -> str:
        form = f"{'+' * self.is_difference}.{self.digits}f"
        text = f"{self.value:{form}}"
        if self.deviation is not None:
            text += f" ± {self.deviation:{form}}"
        if self.interval:
            text += f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]"
        return text + self.mark


class Best(Estimate):
    """The best of its column."""


Cell = str | Estimate

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("caem_jax.evaluation.report"),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
TEMPLATES.tests["best"] = lambda cell: isinstance(cell, Best)


def with_best_marked(rows: list[list[Cell]], columns: Iterable[int], lowest: Container[int] = ()) -> list[list[Cell]]:
    """Marks the highest score of each column, or in some the `lowest`, and those that print the same, unless all do."""
    rows = [list(row) for row in rows]
    for column in columns:
        scores = {n: cell for n, row in enumerate(rows) if isinstance(cell := row[column], Estimate)}
        sign = -1 if column in lowest else 1
        shown = {n: sign * round(score.value, score.digits) for n, score in scores.items()}
        for n, score in scores.items():
            if min(shown.values()) < shown[n] == max(shown.values()):
                rows[n][column] = Best(*score)
    return rows


_COLUMN_CHARACTERS = 70  # about what fits in one of a paper's two columns
_NAME_CHARACTERS = 12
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
    '"': "''",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
}


def _one_line(cell: Cell) -> str:
    return " ".join(str(cell).split())


def _markdown(cell: Cell) -> str:
    # An underscore inside a word, or brackets that no link follows, mean nothing in Markdown.
    text = re.sub(r"[\\`*<>|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))
    return f"**{text}**" if isinstance(cell, Best) else text


def latex(cell: Cell) -> str:
    if not isinstance(cell, Estimate):
        return "".join(_LATEX.get(char, char) for char in _one_line(cell))
    text = latex(str(cell).removesuffix(cell.mark)).replace("-", "$-$")
    text = rf"\textbf{{{text}}}" if isinstance(cell, Best) else text
    return rf"{text}\rlap{{{latex(cell.mark)}}}" if cell.mark else text  # The digits stay in line.


def as_printed(name: str) -> str:
    """A metric or a split as papers spell it, such as R1@0.5 and test-ood."""
    name = re.sub(r"R@(\d+),IoU=", r"R\1@", re.sub("highlight |presence ", "", name).replace("false_", "false "))
    return re.sub(r",(\w.*)", r" (\1)", name).replace("_", "-")


def _latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _stacked(name: str) -> str:
    """A long name of a column takes two lines."""
    lines = re.split(r" (?=\(|after |rejection$)", name, maxsplit=1) if len(name) > _NAME_CHARACTERS else [name]
    return latex(name) if len(lines) == 1 else rf"\shortstack[r]{{{latex(lines[0])}\\{latex(lines[1])}}}"


def _latex_header(header: Sequence[str]) -> list[str]:
    """Neighbours whose names share a first line stand under it together."""
    uppers, _, lowers = zip(*(name.rpartition("\n") for name in header), strict=True)
    spans = []
    rules = []
    first = 1
    for upper, same in itertools.groupby(uppers):
        count = len(list(same))
        spans.append(rf"\multicolumn{{{count}}}{{c}}{{{latex(upper)}}}")
        if upper:
            rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        first += count
    return [*([_latex_row(spans), " ".join(rules)] if rules else []), _latex_row(map(_stacked, lowers))]


class Table(NamedTuple):
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]  # for the author, so LaTeX has none of them
    caption: str = ""  # for a paper's reader
    reference: str = ""  # the label of the row that the caption calls the reference

    def _all_rows(self) -> list[Sequence[Cell]]:
        return [self.header, *self.rows]

    def markdown(self) -> str:
        lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in self._all_rows()]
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
            if index and header[0] == "split" and row[0] != rows[index - 1][0]:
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
            numbers = [cell if isinstance(cell, Estimate) else None for cell in cells]
            columns.append(
                [
                    name,
                    *(round(n.value, 4) if n else guarded(str(c)) for n, c in zip(numbers, cells, strict=True)),
                ]
            )
            if any(n and n.deviation is not None for n in numbers):
                columns.append(
                    [f"{name} sd", *("" if not n or n.deviation is None else round(n.deviation, 4) for n in numbers)]
                )
            for end, word in enumerate(("low", "high")) if any(n and n.interval for n in numbers) else ():
                columns.append(
                    [f"{name} {word}", *(round(n.interval[end], 4) if n and n.interval else "" for n in numbers)]
                )
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
        return text.getvalue()

    def html(self) -> str:
        return TEMPLATES.get_template("table.html").render(table=self)
