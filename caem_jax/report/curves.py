"""The report's plots over many queries: densities, φ, λ, learning curves, and scores by position."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from caem_jax import files, metrics
from caem_jax.data import positions
from caem_jax.report import canvas
from caem_jax.report.comparisons import by_lambda, splits_of
from caem_jax.report.runs import Group
from caem_jax.report.tables import Estimate

BINS = 5
FEWEST_IN_A_BIN = 5
PANEL = (4.4, 3.6)


def _line(axes: Any, points: Mapping[float, Estimate], label: str, index: int) -> None:
    at, estimates = zip(*sorted(points.items()), strict=True)
    errors = [estimate.deviation or 0 for estimate in estimates]
    style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3], "marker": "o", "markersize": 3}
    axes.errorbar(at, [e.value for e in estimates], errors, label=canvas.literal(label, 70), elinewidth=0.7, **style)
    axes.grid(alpha=0.3)


def _with_legend(figure: canvas.Figure) -> canvas.Figure:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.set_figheight(figure.get_figheight() + 0.2 * len(entries))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", frameon=False, fontsize=9)
    return figure


def densities(group: Group) -> canvas.Figure:
    run = group.runs[0]
    panels = {"train: truth": positions.fractions(run.truth("train").queries)}
    for split in group.splits:
        queries = run.truth(split).queries
        predicted = np.concatenate(
            [seed.top_spans(split)[:, 0] / [[q.duration] for q in queries] for seed in group.runs]
        )
        panels |= {f"{split}: truth": positions.fractions(queries), f"{split}: predicted": predicted}
    figure, axes = canvas.grid(1, len(panels), (2.5, 3.1), sharey=True)
    for panel, (title, moments) in zip(axes[0], panels.items(), strict=True):
        density = positions.position_density(moments)
        panel.imshow(
            np.where(np.tri(len(density)), density.T, np.nan), origin="lower", extent=(0, 1, 0, 1), cmap="Blues", vmin=0
        )
        panel.set_xlabel("start")
        panel.set_title(title, fontsize=10)
    axes[0, 0].set_ylabel("end")
    return figure


def phi_curves(groups: list[Group]) -> canvas.Figure | None:
    families: dict[str, list[Group]] = collections.defaultdict(list)
    for group in groups:
        families[files.digest(group.runs[0].settings() | {"tca.probability": None})].append(group)
    swept = [family for family in families.values() if len(family) > 2]
    if not swept:
        return None
    splits = swept[0][0].splits
    figure, axes = canvas.grid(1, len(splits) + 1, PANEL)
    for index, family in enumerate(swept):
        config = family[0].config
        label = f"{config.name}, {'with' if config.caf.enabled else 'without'} CAF"
        for panel, split in zip(axes[0], splits, strict=False):
            _line(
                panel,
                {g.config.tca.probability: Estimate.over_seeds(g.scores(split, metrics.HEADLINE)) for g in family},
                label,
                index,
            )
            panel.set(title=split, xlabel="φ", ylabel=metrics.HEADLINE)
        if ratios := {g.config.tca.probability: ratio for g in family if (ratio := g.discount(splits[-1]))}:
            _line(axes[0, -1], ratios, label, index)
    axes[0, -1].set(title=f"discount ratio on {splits[-1]}", xlabel="φ")
    return _with_legend(figure)


def lambda_curves(groups: list[Group]) -> canvas.Figure | None:
    if not any(group.config.caf.enabled for group in groups):
        return None
    splits = list(dict.fromkeys(["val", *splits_of(groups)]))
    figure, axes = canvas.grid(1, len(splits), PANEL)
    for panel, split in zip(axes[0], splits, strict=True):
        for index, group in enumerate(groups):
            if group.config.caf.enabled and split in ("val", *group.splits):
                _line(panel, by_lambda(group, split), group.label, index)
        panel.set(title=split, xlabel="λ", ylabel=metrics.HEADLINE)
    return _with_legend(figure)


def learning_curves(groups: list[Group]) -> canvas.Figure:
    figure, axes = canvas.grid(1, 2, (6, 3.6))
    for panel, (split, name) in zip(axes[0], (("train", "loss"), ("val", "mIoU")), strict=True):
        for index, group in enumerate(groups):
            by_epoch = collections.defaultdict(list)
            for run in group.runs:
                records = [record for record in run.folder.log() if record["split"] == split]
                epochs, values = np.ceil([r["epoch"] for r in records]), np.array([r[name] for r in records])
                for epoch in np.unique(epochs):
                    by_epoch[epoch].append(float(values[epochs == epoch].mean()))
            if by_epoch:
                _line(
                    panel,
                    {epoch: Estimate.over_seeds(values) for epoch, values in by_epoch.items()},
                    group.label,
                    index,
                )
        panel.set(xlabel="epoch", ylabel=f"{split} {name}")
    return _with_legend(figure)


def scores_by_position(groups: list[Group]) -> canvas.Figure:
    splits = splits_of(groups)
    figure, axes = canvas.grid(2, len(splits), (max(PANEL[0], 9 / len(splits)), 3), sharey=True)
    for column, split in enumerate(splits):
        for index, group in enumerate(groups):
            if split not in group.splits:
                continue
            start, end = positions.fractions(group.runs[0].truth(split).queries).T
            hits = group.per_query(split)[metrics.HEADLINE]
            for panel, (name, values) in zip(
                axes[:, column], {"midpoint": (start + end) / 2, "length": end - start}.items(), strict=True
            ):
                bins = np.minimum((values * BINS).astype(int), BINS - 1)
                if full := [n for n in range(BINS) if (bins == n).sum() >= FEWEST_IN_A_BIN]:
                    _line(panel, {(n + 0.5) / BINS: Estimate(hits[bins == n].mean()) for n in full}, group.label, index)
                panel.set(
                    title=split,
                    xlabel=f"the true moment's {name}, as a share of the video",
                    xlim=(0, 1),
                    ylim=(-3, 103),
                )
                panel.set_ylabel(metrics.HEADLINE)
    return _with_legend(figure)
