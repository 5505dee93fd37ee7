"""The report's plots of single examples: the best and worst queries, and what TCA does."""

from typing import Any

import numpy as np

from caem_jax.report import canvas
from caem_jax.report.timeline import draw_bars


def query_cases(examples: dict[str, Any], split: str) -> canvas.Figure:
    cases, (first, last) = examples["queries"][split], np.array(examples["cells"]).T
    branches = len(cases[0]["scores"])
    figure = canvas.Figure(figsize=(canvas.COLUMN, 2.15 * len(cases)), layout="constrained")
    slots = figure.add_gridspec(2 * len(cases), branches, height_ratios=[1, 4] * len(cases))
    for row, case in enumerate(cases):
        timeline = figure.add_subplot(slots[2 * row, :])
        maps = [figure.add_subplot(slots[2 * row + 1, column]) for column in range(branches)]
        bars: Any = [("truth", *case["truth"], canvas.TRUTH), ("answer", *case["prediction"], canvas.PREDICTION)]
        draw_bars(timeline, bars, case["duration"])
        timeline.set_xlabel("")
        title = f"{case['kind']}, IoU {case['iou']:.2f}, {case['video']}: “{case['query']}”"
        timeline.set_title(canvas.literal(title, 48), loc="left")
        names = ("factual", "counterfactual") if branches == 2 else ("",) * branches
        for panel, name, scores, spans in zip(maps, names, case["scores"], np.array(case["spans"]), strict=True):
            image = np.full((last.max() + 1,) * 2, np.nan)
            real = spans.any(axis=1)  # Cells in a short video's padding have no span.
            image[last[real], first[real]] = np.array(scores)[real]
            side = last[real].max() + 1
            shown = panel.imshow(
                image[:side, :side],
                origin="lower",
                extent=(0, case["duration"]) * 2,
                cmap="viridis_r",  # In grey, a light best cell would look like an empty one.
                vmin=0,
                vmax=np.max(case["scores"]),
            )
            panel.plot(*case["truth"], "P", color="white", markeredgecolor="black", markersize=6, clip_on=False)
            panel.set_xlabel(f"start (s), {name}" if name else "start (s)")
        maps[0].set_ylabel("end (s)")
        figure.colorbar(shown, ax=maps, label="score", shrink=0.9)
    return figure


def tca_pictures(examples: dict[str, Any]) -> canvas.Figure | None:
    if not examples["tca"]:
        return None
    figure, axes = canvas.grid(2 * len(examples["tca"]), 1, (canvas.COLUMN, 1.05), sharex=True)
    for column, example in zip(axes.reshape(-1, 2), examples["tca"], strict=True):
        limit = max(np.abs(tokens).max() for tokens in example["tokens"]) or 1
        for panel, name, tokens, moment in zip(
            column, ("factual", "counterfactual"), example["tokens"], example["moments"], strict=True
        ):
            panel.imshow(
                np.transpose(tokens), aspect="auto", extent=(0, 1, 0, 1), cmap="viridis", vmin=-limit, vmax=limit
            )
            panel.axvspan(*moment, fill=False, edgecolor="white", linewidth=2.5)
            panel.set(ylabel=name, yticks=[])
        column[0].set_title(canvas.literal(f"{example['video']}: “{example['query']}”", 54))
    axes[-1, 0].set_xlabel("share of the video")
    return figure
