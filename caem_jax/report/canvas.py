"""Makes and saves figures. The only module that imports matplotlib, and it needs no display."""

import io
import textwrap
import warnings
from typing import Any

from matplotlib.figure import Figure

TRUTH, PREDICTION = "#009e73", "#d55e00"
__all__ = ["PREDICTION", "TRUTH", "Figure", "grid", "literal", "render"]


def grid(rows: int, columns: int, cell: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(columns * cell[0], rows * cell[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def literal(text: str, width: int = 60) -> str:
    """A user's text, wrapped, and never read as mathematics."""
    return textwrap.fill(text, width, max_lines=3).replace("$", r"\$")


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=110)
    return buffer.getvalue()
