"""The report's plots of single examples: the best and worst queries, and what TCA does."""

from typing import Any

import numpy as np

from caem_jax.report import canvas
from caem_jax.report.timeline import draw_bars


def query_cases(examples: dict[str, Any], split: str) -> canvas.Figure:
    cases, (first, last) = examples["queries"][split], np.array(examples["cells"]).T
    branches = len(cases[0]["scores"])
    figure, axes = canvas.grid(
        len(cases), 1 + branches, (11 / (1 + branches), 2.3), width_ratios=[2.2] + [1] * branches
    )
    for (timeline, *maps), case in zip(axes, cases, strict=True):
        bars: Any = [("truth", *case["truth"], canvas.TRUTH), ("prediction", *case["prediction"], canvas.PREDICTION)]
        draw_bars(timeline, bars, case["duration"])
        title = f"{case['kind']}, IoU {case['iou']:.2f}, {case['video']}: “{case['query']}”"
        timeline.set_title(canvas.literal(title, 66), loc="left", fontsize=10)
        names = ("factual", "counterfactual") if branches == 2 else ("one",)
        for panel, name, scores, spans in zip(maps, names, case["scores"], np.array(case["spans"]), strict=True):
            image = np.full((last.max() + 1,) * 2, np.nan)
            real = spans.any(axis=1)  # Cells in a short video's padding have no span.
            image[last[real], first[real]] = np.array(scores)[real]
            side = last[real].max() + 1
            shown = panel.imshow(
                image[:side, :side],
                origin="lower",
                extent=(0, case["duration"]) * 2,
                vmin=0,
                vmax=np.max(case["scores"]),
            )
            panel.plot(*case["truth"], "+", color="red", markersize=11, markeredgewidth=2, clip_on=False)
            panel.set(xlabel="start (s)", ylabel="end (s)")
            panel.set_title(f"{name} branch", fontsize=10)
        figure.colorbar(shown, ax=maps, label="score", shrink=0.9)
    return figure


def tca_pictures(examples: dict[str, Any]) -> canvas.Figure | None:
    if not examples["tca"]:
        return None
    figure, axes = canvas.grid(2, len(examples["tca"]), (6.5, 2.1), sharex=True)
    for column, example in zip(axes.T, examples["tca"], strict=True):
        limit = max(np.abs(tokens).max() for tokens in example["tokens"]) or 1
        for panel, name, tokens, moment in zip(
            column, ("factual", "counterfactual"), example["tokens"], example["moments"], strict=True
        ):
            panel.imshow(np.transpose(tokens), aspect="auto", extent=(0, 1, 0, 1), cmap="RdBu", vmin=-limit, vmax=limit)
            panel.axvspan(*moment, fill=False, edgecolor="black", linewidth=3)
            panel.set(ylabel=name, yticks=[])
        column[0].set_title(canvas.literal(f"{example['video']}: “{example['query']}”", 70), fontsize=10)
        column[1].set_xlabel("share of the video")
    return figure
