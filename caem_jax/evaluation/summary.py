"""Scores as plain text, for the terminal."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.evaluation import published
from caem_jax.evaluation.answers import AFTER_REJECTION
from caem_jax.evaluation.audit import blind_label
from caem_jax.evaluation.run_metrics import RunMetrics
from caem_jax.evaluation.tables import Cell, Estimate, Table

Row = tuple[str, Mapping[str, Any]]  # a method, and its scores or their intervals

_COLUMNS = (
    "R@1,IoU=0.3",
    "R@1,IoU=0.5",
    "R@1,IoU=0.7",
    "dR@1,IoU=0.5",
    "dR@1,IoU=0.7",
    "R@5,IoU=0.5",
    "mIoU",
    "mAP",
)
_APART = ("highlight", "video R@", "rejection", "false_rejection", metrics.PRESENCE)

FOLD_METRICS = (metrics.HEADLINE, "R@1,IoU=0.7", "mIoU", "mAP", "balanced_recall")


def _cell(value: float | list[float] | None) -> str:
    """Blind baselines and runs of earlier releases have no mAP."""
    return "" if value is None else "{:.1f}-{:.1f}".format(*value) if isinstance(value, list) else f"{value:.2f}"


def _other_tasks(runs: Sequence[RunMetrics]) -> list[str]:
    """Highlights, rejection and the recall of videos: one run's with their intervals, or else the seeds' mean."""
    first = runs[0]
    lines = []
    for split in first.shown_splits:
        scores = first.splits[split]
        for name in (name for name in scores if name.startswith(_APART) or name.endswith(AFTER_REJECTION)):
            line = f"{name[0].upper()}{name[1:]} on {split}".replace("False_", "False ")
            if name == metrics.PRESENCE and "rejection" not in scores:
                if not first.has_presence:
                    continue
                line += ", for a query's own video against another"
            values = [run.splits[split][name] for run in runs if name in run.splits[split]]
            interval = first.intervals.get(split, {}).get(name) if len(runs) == 1 else None
            lines.append(f"{line}: {statistics.fmean(values):.2f}" + (f" ({_cell(interval)})" if interval else ""))
    return lines


def _rows(runs: Sequence[RunMetrics], split: str, label: str) -> list[Row]:
    """One run with its intervals, or else each seed with their mean and deviation, and then the baselines."""
    first = runs[0]
    rows: list[Row] = [(label.format(run=run), run.splits[split]) for run in runs]
    if len(runs) > 1:
        seeds = [run.splits[split] for run in runs]
        spreads = {name: own for name in seeds[0] if (own := Estimate.of_metric(seeds, name))}
        rows.append((f"mean of {len(runs)} seeds", {name: own.value for name, own in spreads.items()}))
        rows.append(
            ("standard deviation", {name: own.deviation for name, own in spreads.items()} | {"n": seeds[0]["n"]})
        )
    elif split in first.intervals:
        rows.append(("  95% interval", first.intervals[split]))
    if split in first.zero_shot:
        rows.append(("zero-shot", first.zero_shot[split]))
    return rows + [(blind_label(name, own.window), own.splits[split]) for name, own in first.baselines.items()]


def _papers_figures(run: RunMetrics) -> list[str]:
    """The paper's method and its rivals, on a benchmark of the paper's whose videos are as they were."""
    compared = [row for row in published.published_rows(run.benchmark).values() if row.venue]
    columns = published.paper_columns(run.benchmark, published.RECALL + published.DISCOUNTED)
    columns = [column for column in columns if column[0] in run.splits and any(column in r.figures for r in compared)]
    if not columns or run.shift or run.corpus or (run.among or 1) > 1:
        return []
    header = ["in the paper", "features", *published.paper_header(columns)]
    rows: list[list[Cell]] = [[row.method, row.features, *row.cells(columns)] for row in compared]
    return ["", Table("", "", header, rows, [published.provenance(run.benchmark)]).text(left=2)]


def _facts(runs: Sequence[RunMetrics]) -> list[str]:
    first = runs[0]
    features = f"Features: {first.features.name}, {first.features.width} wide."
    chosen = first.selection
    if len(runs) > 1:
        epochs = ", ".join(f"epoch {run.selection.epoch:g} for seed {run.seed}" for run in runs if run.selection)
        return [features, f"Chosen on val by {chosen.metric}: {epochs}."] if chosen else [features]
    ratios = {split: own.get(metrics.HEADLINE) for split, own in first.discount_ratio.items()}
    facts = [
        f"Discount ratio of {metrics.HEADLINE} on {split}: {r:.3f}" for split, r in ratios.items() if r is not None
    ]
    facts.append(f"{features} Seed {first.seed}.")
    if chosen:
        facts.append(f"Checkpoint: epoch {chosen.epoch:g}, chosen on val by {chosen.metric} ({chosen.score:.2f}).")
    return facts


def run_summary(*seeds: Mapping[str, Any], label: str = "{run.name}") -> str:
    """Every test split of a run's metrics, or of several seeds', beside the baselines, and what the scores rest on."""
    runs = list(map(RunMetrics.of, seeds))
    first = runs[0]
    rules = metrics.USUAL.changed(**first.rules)
    columns = rules.columns(_COLUMNS)
    rows: list[list[Cell]] = [
        [split, method, f"{scores['n']:,.0f}" if "n" in scores else "", *(_cell(scores.get(name)) for name in columns)]
        for split in first.shown_splits
        for method, scores in _rows(runs, split, label)
    ]
    notes = _other_tasks(runs) + _facts(runs)
    if rules.inclusive:
        notes.append("An IoU equal to the threshold is a hit (eval.inclusive).")
    for dtype, setting, products in sorted({run.precision for run in runs if run.precision}):
        notes.append(f"Precision: {dtype} values, with products in {products} (model.precision={setting}).")
    notes += first.notes
    table = Table("", "", ["split", "method", "n", *columns], rows, notes)
    return "\n".join([table.text(left=2), *_papers_figures(first)] if rows else notes)


def seeds_summary(seeds: Sequence[Mapping[str, Any]]) -> str:
    return run_summary(*seeds, label="{run.name}, seed {run.seed}")


def folds_summary(settings: Sequence[dict[str, Any]]) -> str:
    every_seed = [seed for setting in settings for seed in setting["seeds"].values()]
    names = [key for key in FOLD_METRICS if all(key in seed for seed in every_seed)]
    rows: list[list[Cell]] = []
    for setting in settings:
        seeds = setting["seeds"].values()
        scores = (Estimate.over_seeds([seed[key] for seed in seeds]) for key in names)
        rows.append([setting["setting"], f"{int(setting['n']):,}", str(len(seeds)), *scores])
    note = "Each query of train and val is scored once, after the last epoch of a run that never saw its video."
    return Table("", "", ["setting", "n", "seeds", *names], rows, [note]).text()
