"""Scores as plain text, for the terminal."""

import statistics
from collections.abc import Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.errors import aligned
from caem_jax.evaluation.answers import AFTER_REJECTION

Row = tuple[str, str, dict[str, Any]]  # a split, a method and its scores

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


def _shown_splits(summary: dict[str, Any]) -> list[str]:
    return [split for split in summary["splits"] if split != "val"] or list(summary["splits"])


def _columns(summary: dict[str, Any]) -> list[str]:
    return metrics.USUAL.changed(**summary.get("rules", {})).columns(_COLUMNS)


def _table(summary: dict[str, Any], rows: Sequence[Row]) -> str:
    """Blind baselines and runs of earlier releases have no mAP."""
    columns = _columns(summary)
    lines = [["split", "method", "n", *(name.replace(",IoU=", " ") for name in columns)]]
    for split, method, scores in rows:
        count = f"{scores['n']:,}" if "n" in scores else ""
        lines.append([split, method, count, *(_cell(scores.get(name)) for name in columns)])
    return aligned(lines, left=2)


def _cell(value: float | list[float] | None) -> str:
    return "" if value is None else "{:.1f}-{:.1f}".format(*value) if isinstance(value, list) else f"{value:.2f}"


def _other_tasks(summaries: Sequence[dict[str, Any]]) -> list[str]:
    """Highlights, rejection and the recall of videos: one run's with their intervals, or else the seeds' mean."""
    first = summaries[0]
    lines = []
    for split in _shown_splits(first):
        scores = first["splits"][split]
        for name in (name for name in scores if name.startswith(_APART) or name.endswith(AFTER_REJECTION)):
            values = [own[name] for summary in summaries if name in (own := summary["splits"][split])]
            line = f"{name[0].upper()}{name[1:]} on {split}".replace("False_", "False ")
            if name == metrics.PRESENCE and "rejection" not in scores:
                line += ", for a query's own video against another"
            interval = first.get("intervals", {}).get(split, {}).get(name) if len(summaries) == 1 else None
            lines.append(f"{line}: {statistics.fmean(values):.2f}" + (f" ({_cell(interval)})" if interval else ""))
    return lines


def _baseline_rows(summary: dict[str, Any], split: str) -> list[Row]:
    zero_shot = [(split, "zero-shot", summary["zero_shot"][split])] if "zero_shot" in summary else []
    return zero_shot + [
        (split, "blind: {} [{:g}, {:g}]".format(name, *blind["window"]), blind["splits"][split])
        for name, blind in summary["baselines"].items()
    ]


def _method_lines(summaries: Sequence[dict[str, Any]]) -> list[str]:
    line = "Precision: {dtype} values, with products in {products} (model.precision={setting})."
    lines = sorted({line.format(**summary["precision"]) for summary in summaries if "precision" in summary})
    is_inclusive = summaries[0].get("rules", {}).get("inclusive")
    return ["An IoU equal to the threshold is a hit (eval.inclusive)."] * bool(is_inclusive) + lines


def run_summary(summary: dict[str, Any]) -> str:
    """Every test split beside the blind baselines, and what the scores rest on."""
    rows: list[Row] = []
    for split in _shown_splits(summary):
        rows.append((split, summary["name"], summary["splits"][split]))
        if "intervals" in summary:
            rows.append((split, "  95% interval", summary["intervals"][split]))
        rows += _baseline_rows(summary, split)
    lines = [_table(summary, rows), "", *_other_tasks([summary])] if rows else []
    for split, ratios in summary["discount_ratio"].items():
        if ratios[metrics.HEADLINE] is not None:
            lines.append(f"Discount ratio of {metrics.HEADLINE} on {split}: {ratios[metrics.HEADLINE]:.3f}")
    lines.append("Features: {name}, {width} wide.".format(**summary["features"]) + f" Seed {summary['seed']}.")
    if selection := summary.get("selection"):
        lines.append("Checkpoint: epoch {epoch}, chosen on val by {metric} ({score:.2f}).".format(**selection))
    return "\n".join(lines + _method_lines([summary]) + summary["notes"])


def seeds_summary(summaries: Sequence[dict[str, Any]]) -> str:
    """As `run_summary`, for runs that differ only in their seed, with their mean and standard deviation."""
    first = summaries[0]
    rows: list[Row] = []
    for split in _shown_splits(first):
        scores = [summary["splits"][split] for summary in summaries]
        rows += [(split, f"{first['name']}, seed {s['seed']}", s["splits"][split]) for s in summaries]
        if len(scores) > 1:
            for name, of in (
                (f"mean of {len(scores)} seeds", statistics.fmean),
                ("standard deviation", statistics.stdev),
            ):
                shared = (key for key in _columns(first) if all(key in own for own in scores))
                rows.append(
                    (split, name, {"n": scores[0]["n"]} | {key: of([s[key] for s in scores]) for key in shared})
                )
        rows += _baseline_rows(first, split)
    epochs = ", ".join(f"epoch {summary['selection']['epoch']} for seed {summary['seed']}" for summary in summaries)
    lines = [
        _table(first, rows),
        "",
        *_other_tasks(summaries),
        "Features: {name}, {width} wide.".format(**first["features"]),
        f"Chosen on val by {first['selection']['metric']}: {epochs}.",
    ]
    return "\n".join(lines + _method_lines(summaries) + first["notes"])


def folds_summary(settings: Sequence[dict[str, Any]]) -> str:
    def cell(scores: list[float]) -> str:
        return f"{statistics.fmean(scores):.1f}" + (f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else "")

    every_seed = [seed for setting in settings for seed in setting["seeds"].values()]
    names = [key for key in FOLD_METRICS if all(key in seed for seed in every_seed)]
    rows = [["setting", "n", "seeds", *(key.replace(",IoU=", " ") for key in names)]]
    for setting in settings:
        seeds = setting["seeds"].values()
        scores = (cell([seed[key] for seed in seeds]) for key in names)
        rows.append([setting["setting"], f"{int(setting['n']):,}", str(len(seeds)), *scores])
    note = "Each query of train and val is scored once, after the last epoch of a run that never saw its video."
    return f"{aligned(rows, left=1)}\n\n{note}"
