"""Makes and saves figures and timelines. The only module that imports matplotlib, and it needs no display."""

import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Figure

from caem_jax import files
from caem_jax.storage.outputs import marked_plot

TRUTH = "#009e73"
PREDICTION = "#d55e00"
COLOURS = (PREDICTION, "#0072b2", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")  # of methods
COLUMN = 3.25  # inches: one of the two columns of CVPR, ACM and IEEE papers

_MARKERS = "os^Dv<>pX*h"  # "P" is the truth's
_DASHES = ("-", "--", ":", "-.")


def line_style(index: int) -> dict[str, Any]:
    """Lines differ in marker and dashes as well as colour, so that they read in grey."""
    colour, marker, dashes = (options[index % len(options)] for options in (COLOURS, _MARKERS, _DASHES))
    return {"color": colour, "marker": marker, "linestyle": dashes, "markerfacecolor": "white" if index % 2 else None}


def paper_style() -> contextlib.AbstractContextManager[None]:
    """Sizes for a figure that is printed as it is, and the embedded fonts that publishers ask for."""
    sizes = {"font.size": 7, "axes.titlesize": 7, "lines.linewidth": 1, "lines.markersize": 3.5}
    return matplotlib.rc_context(sizes | {"pdf.fonttype": 42})  # type: ignore[arg-type]


def grid(rows: int, columns: int, cell: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(columns * cell[0], rows * cell[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def with_legend(figure: Figure, columns: int = 1) -> Figure:
    """One legend for all panels, in room of its own below them."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        lines = sum(1 + label.count("\n") for label in entries) / columns
        figure.set_figheight(figure.get_figheight() + 0.15 * lines)
        style: dict[str, Any] = {"ncols": columns, "frameon": False, "handlelength": 3.5}
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", **style)
    return figure


def literal(text: str, width: int = 60) -> str:
    """A user's text, wrapped, and never read as mathematics."""
    return textwrap.fill(text.encode(errors="replace").decode(), width, max_lines=3).replace("$", r"\$")


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=110 if figure.get_figwidth() > 2 * COLUMN else 250)
    return buffer.getvalue()


FRAMES = 10
MOST_QUERIES = 12
MOST_MOMENTS = 5


def plot_answers(
    path: files.PathLike,
    queries: Sequence[str],
    answers: Sequence[Sequence[Any]],
    duration: float,
    video: files.PathLike | None,
) -> None:
    shown = list(zip(queries, answers, strict=True))[:MOST_QUERIES]
    figure, axes = grid(len(shown) + bool(video), 1, (11, 1.9), sharex=True)
    if video:
        from caem_jax.video.decode import FrameReader

        strip = np.concatenate(list(itertools.islice(FrameReader(video, FRAMES / duration), FRAMES)), axis=1)
        height = duration * strip.shape[0] / strip.shape[1]
        axes[0, 0].imshow(strip, extent=(0, duration, 0, height))
        axes[0, 0].set_yticks([])
    for row, (query, moments) in zip(axes[bool(video) :, 0], shown, strict=True):
        best = moments[:MOST_MOMENTS]
        for rank, moment in enumerate(best):
            colour = "0.7" if rank else PREDICTION
            row.barh(rank, moment.end - moment.start, 0.6, moment.start, color=colour, edgecolor=colour)
        row.set_yticks(range(len(best)), [f"{m.start:.1f}–{m.end:.1f} s, {m.score:.2f}" for m in best])
        row.set(xlim=(0, duration), ylim=(len(best) - 0.5, -0.5), xlabel="seconds")
        row.set_title(literal(query, 110), loc="left", fontsize=10)
    if len(queries) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(queries)} queries")
    kind = files.Path(path).suffix[1:].lower()
    files.write_bytes(path, marked_plot(render(figure, kind), kind))
