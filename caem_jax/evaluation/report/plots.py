"""The report's plots: over many queries, of single examples, and of what TCA does."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caem_jax import files, metrics
from caem_jax.data import positions
from caem_jax.evaluation.audit import every_moment
from caem_jax.evaluation.report import canvas
from caem_jax.evaluation.report.canvas import draw_bars
from caem_jax.evaluation.report.comparisons import by_lambda, splits_of
from caem_jax.evaluation.report.runs import UNREADABLE, Group, Method
from caem_jax.evaluation.report.tables import Estimate, as_printed

BINS = 5
FEWEST_IN_A_BIN = 5
HEADLINE = as_printed(metrics.HEADLINE)
PANEL = (canvas.COLUMN, 1.55)


def _line(axes: Any, points: Mapping[float, Estimate], label: str, index: int) -> None:
    at, estimates = zip(*sorted(points.items()), strict=True)
    values = [each.value for each in estimates]
    errors = [each.deviation or 0 for each in estimates]
    style = canvas.line_style(index) | {"markevery": max(len(at) // 12, 1), "elinewidth": 0.5}
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    axes.errorbar(at, values, errors, label=" " + canvas.literal(label, 52), **style)
    axes.grid(alpha=0.3)


def _with_legend(figure: canvas.Figure) -> canvas.Figure:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.set_figheight(figure.get_figheight() + 0.15 * sum(1 + label.count("\n") for label in entries))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", frameon=False, handlelength=3.5)
    return figure


def densities(group: Method, splits: Sequence[str] = ()) -> canvas.Figure | None:
    """A row for each split: the training moments if known, the true ones and the predicted ones."""
    shown = [split for split in splits_of([group], splits) if group.has_positions(split)]
    if not shown or group.rules.corpus:
        return None
    prior = {"train": every_moment(group.queries("train"))[0]} if group.has_positions("train") else {}
    side = canvas.COLUMN / (len(prior) + 2)
    figure, axes = canvas.grid(
        len(shown), len(prior) + 2, (side, side + 1.0 / len(shown) + 0.15), sharex=True, sharey=True
    )
    for row, split in zip(axes, shown, strict=True):
        queries = group.queries(split)
        predicted = np.clip(group.seed_spans(split) / [[query.duration] for query in queries], 0, 1).reshape(-1, 2)
        panels = {f"{as_printed(split)}\ntruth": every_moment(queries)[0], f"{as_printed(split)}\npredicted": predicted}
        for panel, (title, moments) in zip(row, (prior | panels).items(), strict=True):
            moments = moments[moments[:, 1] > moments[:, 0]]
            if len(moments):
                density = positions.position_density(moments)
                image = np.where(np.tri(len(density)), density.T / density.max(), np.nan)
                drawn = panel.imshow(image, origin="lower", extent=(0, 1, 0, 1), cmap="Blues", vmin=0, vmax=1)
                drawn.set_cmap(drawn.cmap.with_extremes(bad="white"))  # Some viewers fringe what is transparent.
            panel.set(title=title.replace("$", r"\$"), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
            panel.xaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel("end")
    for panel in axes[-1]:
        panel.set_xlabel("start")
    scale = "density, as a share of the panel's peak"
    figure.colorbar(axes[0, -2].images[0], ax=axes, label=scale, location="bottom", shrink=0.6, aspect=35)
    figure.supxlabel(canvas.literal(f"predicted by {group.label}", 60), fontsize="medium")
    return figure


def phi_curves(groups: list[Group]) -> canvas.Figure | None:
    families: dict[str, list[Group]] = collections.defaultdict(list)
    for group in groups:
        families[files.digest(group.runs[0].identity() | {"tca.probability": None})].append(group)
    swept = [family for family in families.values() if len(family) > 2]
    if not swept:
        return None
    splits = swept[0][0].splits
    shifted = [split for split in splits if swept[0][0].discount(split)][-1:]
    figure, axes = canvas.grid(len(splits) + len(shifted), 1, PANEL)
    for index, family in enumerate(swept):
        settings = family[0].settings
        by_phi = {group.settings.batches.tca_probability: group for group in family}
        label = f"{settings.name}, {'with' if settings.model.has_two_branches else 'without'} CAF"
        for panel, split in zip(axes[:, 0], splits, strict=False):
            if split in family[0].splits:
                points = {phi: Estimate.over_seeds(g.scores(split, metrics.HEADLINE)) for phi, g in by_phi.items()}
                _line(panel, points, label, index)
            panel.set(title=canvas.literal(as_printed(split)), xlabel="φ", ylabel=HEADLINE)
        for split in shifted:
            if ratios := {phi: ratio for phi, group in by_phi.items() if (ratio := group.discount(split))}:
                _line(axes[-1, 0], ratios, label, index)
            axes[-1, 0].set(title=canvas.literal(as_printed(split)), xlabel="φ", ylabel="discount ratio")
    return _with_legend(figure)


def lambda_curves(groups: list[Group]) -> canvas.Figure | None:
    splits = list(dict.fromkeys(split for group in groups for split in group.lambda_splits))
    if not splits:
        return None
    figure, axes = canvas.grid(len(splits), 1, PANEL)
    for panel, split in zip(axes[:, 0], splits, strict=True):
        for index, group in enumerate(groups):
            if split in group.lambda_splits:
                _line(panel, by_lambda(group, split), group.label, index)
        panel.set(title=canvas.literal(as_printed(split)), xlabel="λ", ylabel=HEADLINE)
    return _with_legend(figure)


def learning_curves(groups: list[Group]) -> canvas.Figure:
    figure, axes = canvas.grid(2, 1, PANEL, sharex=True)
    score = "mAP" if all(group.settings.train.select == "mAP" for group in groups) else "mIoU"
    for panel, (split, name) in zip(axes[:, 0], (("train", "loss"), ("val", score)), strict=True):
        for index, group in enumerate(groups):
            by_epoch = collections.defaultdict(list)
            for run in group.runs:
                with contextlib.suppress(*UNREADABLE):  # A run whose log is damaged has no curve.
                    records = [record for record in run.folder.log() if record["split"] == split]
                    epochs = np.ceil([r["epoch"] for r in records])
                    values = np.array([r[name] for r in records])
                    for epoch in np.unique(epochs):
                        by_epoch[epoch].append(float(values[epochs == epoch].mean()))
            if points := {e: Estimate.over_seeds(seeds) for e, seeds in by_epoch.items() if np.isfinite(seeds).all()}:
                _line(panel, points, group.label, index)
        panel.set_ylabel(f"{split} {name}")
    axes[-1, 0].set_xlabel("epoch")
    axes[-1, 0].xaxis.get_major_locator().set_params(integer=True)
    return _with_legend(figure)


def scores_by_position(groups: Sequence[Method], splits: Sequence[str] = ()) -> canvas.Figure | None:
    drawn = {
        split: indices
        for split in splits_of(groups, splits)
        if (indices := [n for n, group in enumerate(groups) if split in group.splits and group.has_positions(split)])
    }
    if not drawn:
        return None
    figure, axes = canvas.grid(len(drawn), 2, (canvas.COLUMN / 2, 1.35 + 0.4 / len(drawn)), sharex=True, sharey=True)
    for row, (split, indices) in zip(axes, drawn.items(), strict=True):
        for index in indices:
            moments, owner = every_moment(groups[index].queries(split))
            start, end = moments.T
            hits = groups[index].per_query(split)[metrics.HEADLINE][owner]
            shares = 1 / np.bincount(owner)[owner]  # A query's moments share its weight.
            for panel, values in zip(row, ((start + end) / 2, end - start), strict=True):
                bins = np.minimum((values * BINS).astype(int), BINS - 1)
                if full := [n for n in range(BINS) if (bins == n).sum() >= FEWEST_IN_A_BIN]:
                    points = {(n + 0.5) / BINS: Estimate(np.average(hits, weights=shares * (bins == n))) for n in full}
                    _line(panel, points, groups[index].label, index)
                panel.set(title=canvas.literal(as_printed(split), 26), xlim=(0, 1), ylim=(-3, 103))
                panel.xaxis.set_major_formatter("{x:g}")
        row[0].set_ylabel(HEADLINE)
    for panel, name in zip(axes[-1], ("midpoint", "length"), strict=True):
        panel.set_xlabel(f"true {name} / duration")
    return _with_legend(figure) if any(panel.lines for panel in axes.flat) else None


def _is_a_map(cells: np.ndarray, cases: Sequence[dict[str, Any]]) -> bool:
    """Whether the proposals lie about where their cells do. A backbone may have numbered mere slots as its cells."""
    spans = np.array(cases[0]["spans"][0])
    real = spans.any(axis=1)
    side = cells[real].max(initial=0) + 1
    return real.sum() > side and np.median(np.abs((cells[real] + 0.5) / side - spans[real])) < 0.1 + 1 / side


def _draw_map(panel: Any, case: dict[str, Any], branch: int, cells: np.ndarray) -> Any:
    first, last = cells.T
    image = np.full((last.max() + 1,) * 2, np.nan)
    real = np.array(case["spans"][branch]).any(axis=1)  # Cells in a short video's padding have no span.
    image[last[real], first[real]] = np.array(case["scores"][branch])[real]
    side = last[real].max() + 1
    shown = panel.imshow(
        image[:side, :side],
        origin="lower",
        extent=(0, case["duration"]) * 2,
        cmap="viridis_r",  # In grey, a light best cell would look like an empty one.
        vmin=0,
        vmax=np.max(case["scores"]),
    )
    truth = np.reshape(case["truth"], (-1, 2)).T
    panel.plot(*truth, "P", color="white", markeredgecolor="black", markersize=6, clip_on=False)
    return shown


def _draw_spans(panel: Any, case: dict[str, Any], branch: int, parts: int) -> None:
    """Each span at the height of its score. Proposals in several `parts` hold each branch's own in turn."""
    spans, scores = (
        np.array_split(np.array(case[name][branch]), parts)[branch % parts] for name in ("spans", "scores")
    )
    for start, end in np.reshape(case["truth"], (-1, 2)):
        panel.axvspan(start, end, color=canvas.TRUTH, alpha=0.2, linewidth=0)
    panel.hlines(scores, *(spans.clip(0, 1).T * case["duration"]), color="black", linewidth=0.8)
    panel.set(xlim=(0, case["duration"]), ylim=(0, 1.05 * np.max(case["scores"]) or 1))


def query_cases(examples: dict[str, Any], split: str) -> canvas.Figure:
    cases = examples["queries"][split]
    cells = None if examples["cells"] is None else np.array(examples["cells"])
    is_a_map = cells is not None and _is_a_map(cells, cases)
    branches = len(cases[0]["scores"])
    figure = canvas.Figure(figsize=(canvas.COLUMN, 2.15 * len(cases)), layout="constrained")
    slots = figure.add_gridspec(2 * len(cases), branches, height_ratios=[1, 4] * len(cases))
    for row, case in enumerate(cases):
        timeline = figure.add_subplot(slots[2 * row, :])
        panels = [figure.add_subplot(slots[2 * row + 1, column]) for column in range(branches)]
        truth = np.reshape(case["truth"], (-1, 2)).T
        bars: Any = [("truth", *truth, canvas.TRUTH), ("answer", *case["prediction"], canvas.PREDICTION)]
        draw_bars(timeline, bars, case["duration"])
        timeline.set_xlabel("")
        timeline.xaxis.set_major_formatter("{x:g} s")
        timeline.set_title(canvas.literal(f"{case['kind']}, IoU {case['iou']:.2f}: “{case['query']}”", 48), loc="left")
        for branch, panel in enumerate(panels):
            name = f", {('factual', 'counterfactual')[branch]}" if branches == 2 else ""
            panel.set_xlabel(("start (s)" if is_a_map else "seconds") + name)
            if cells is not None and is_a_map:
                shown = _draw_map(panel, case, branch, cells)
            else:
                _draw_spans(panel, case, branch, branches if cells is None else 1)
        panels[0].set_ylabel("end (s)" if is_a_map else "score")
        if is_a_map:
            figure.colorbar(shown, ax=panels, label="score", shrink=0.9)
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
            for colour, width in (("black", 3), ("white", 1.5)):  # Inset and over the frame, to show on a whole video.
                panel.axvspan(*moment, 0.08, 0.92, fill=False, edgecolor=colour, lw=width, clip_on=False, zorder=3)
            panel.set(ylabel=name, yticks=[])
        column[0].set_title(canvas.literal(f"“{example['query']}”", 54))
    axes[-1, 0].set_xlabel("share of the video")
    return figure
