"""Makes and saves figures. The only module that imports matplotlib, and it needs no display."""

import contextlib
import io
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

TRUTH, PREDICTION = "#009e73", "#d55e00"
COLUMN = 3.25  # inches: one of the two columns of CVPR, ACM and IEEE papers
__all__ = ["COLUMN", "PREDICTION", "TRUTH", "Figure", "grid", "line_style", "literal", "paper_style", "render"]

_COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv<>PX*h"
_DASHES = ("-", "--", ":", "-.")


def line_style(index: int) -> dict[str, Any]:
    """Lines differ in marker and dashes as well as colour, so that they read in grey."""
    colour, marker, dashes = (options[index % len(options)] for options in (_COLOURS, _MARKERS, _DASHES))
    return {"color": colour, "marker": marker, "linestyle": dashes, "markerfacecolor": "white" if index % 2 else colour}


def paper_style() -> contextlib.AbstractContextManager[None]:
    """Sizes for a figure that is printed as it is, and the embedded fonts that publishers ask for."""
    sizes = {"font.size": 7, "axes.titlesize": 7, "lines.linewidth": 1, "lines.markersize": 3.5}
    return matplotlib.rc_context(sizes | {"pdf.fonttype": 42})  # type: ignore[arg-type]


def grid(rows: int, columns: int, cell: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(columns * cell[0], rows * cell[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def literal(text: str, width: int = 60) -> str:
    """A user's text, wrapped, and never read as mathematics."""
    return textwrap.fill(text.encode(errors="replace").decode(), width, max_lines=3).replace("$", r"\$")


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=110 if figure.get_figwidth() > 2 * COLUMN else 250)
    return buffer.getvalue()
