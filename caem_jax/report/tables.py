"""A table, and its Markdown, CSV, LaTeX and HTML. Users' text stays text in each."""

import csv
import html
import io
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    deviation: float | None = None
    interval: Sequence[float] | None = None
    digits: int = 1

    @classmethod
    def over_seeds(cls, values: Sequence[float], digits: int = 1) -> "Estimate":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, digits=digits)

    def __str__(self) -> str:
        if self.interval:
            return "{:+.1f} [{:+.1f}, {:+.1f}]".format(self.value, *self.interval)
        return f"{self.value:.{self.digits}f}" + (
            "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        )


Cell = str | Estimate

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
}


def _one_line(cell: Cell) -> str:
    return " ".join(str(cell).split())


def _markdown(cell: Cell) -> str:
    # An underscore inside a word, or brackets that no link follows, mean nothing in Markdown.
    return re.sub(r"[\\`*<>|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))


def _latex(cell: Cell) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(cell))


def _spreadsheet_text(text: str) -> str:
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


class Table(NamedTuple):
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]

    def _all_rows(self) -> list[Sequence[Cell]]:
        return [self.header, *self.rows]

    def markdown(self) -> str:
        lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in self._all_rows()]
        lines.insert(1, "|" + "---|" * len(self.header))
        return "\n\n".join([f"### {_markdown(self.title)}", "\n".join(lines), *map(_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in self._all_rows())
        caption = _latex(" ".join([self.title + ".", *self.notes]))
        opening = [
            r"\begin{table*}",
            rf"\caption{{{caption}}}",
            r"\small",
            rf"\begin{{tabular}}{{{'l' * len(self.header)}}}",
        ]
        return "\n".join(
            [*opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table*}", ""]
        )

    def csv(self) -> str:
        """Numbers stay numbers: a deviation or an interval gets columns of its own."""
        columns: list[list[object]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            numbers = [cell if isinstance(cell, Estimate) else None for cell in cells]
            columns.append(
                [
                    name,
                    *(
                        round(n.value, 4) if n else _spreadsheet_text(str(c))
                        for n, c in zip(numbers, cells, strict=True)
                    ),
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
        def row(cells: Sequence[Cell], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

        body = "\n".join(row(cells, "td") for cells in self.rows)
        notes = "".join(f'<p class="note">{html.escape(note)}</p>' for note in self.notes)
        table = f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return f'<h3>{html.escape(self.title)}</h3><div class="wide">{table}</div>{notes}'
