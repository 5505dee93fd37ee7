"""Timelines of moments, for `predict --plot` and the report."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.report import canvas
from caem_jax.storage.output_kinds import marked_plot

FRAMES = 10
MOST_QUERIES = 12
MOST_MOMENTS = 5


def draw_bars(axes: Any, bars: Sequence[tuple[str, float, float, str]], duration: float) -> None:
    """Each bar is (label, start, end, colour), from the top down."""
    labels, starts, ends, colours = zip(*bars, strict=True)
    axes.barh(range(len(bars)), np.subtract(ends, starts), left=starts, color=colours, edgecolor=colours, height=0.6)
    axes.set_yticks(range(len(bars)), labels)
    axes.set(xlim=(0, duration), ylim=(len(bars) - 0.5, -0.5), xlabel="seconds")


def plot_answers(
    path: files.PathLike, queries: Sequence[str], answers: Sequence[Sequence[Any]], duration: float, video: str | None
) -> None:
    shown = list(zip(queries, answers, strict=True))[:MOST_QUERIES]
    figure, axes = canvas.grid(len(shown) + bool(video), 1, (11, 1.9), sharex=True)
    if video:
        from caem_jax.video.decode import FrameReader

        strip = np.concatenate(list(itertools.islice(FrameReader(video, FRAMES / duration), FRAMES)), axis=1)
        height = duration * strip.shape[0] / strip.shape[1]
        axes[0, 0].imshow(strip, extent=(0, duration, 0, height))
        axes[0, 0].set_yticks([])
    for row, (query, moments) in zip(axes[bool(video) :, 0], shown, strict=True):
        bars = [
            (f"{m.start:.1f}–{m.end:.1f} s, {m.score:.2f}", m.start, m.end, "0.7" if rank else canvas.PREDICTION)
            for rank, m in enumerate(moments[:MOST_MOMENTS])
        ]
        draw_bars(row, bars, duration)
        row.set_title(canvas.literal(query, 110), loc="left", fontsize=10)
    if len(queries) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(queries)} queries")
    kind = files.Path(path).suffix[1:].lower()
    files.write_bytes(path, marked_plot(canvas.render(figure, kind), kind))
