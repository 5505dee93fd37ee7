"""Scores as plain text, for the terminal."""

import statistics
from collections.abc import Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.errors import aligned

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
_HEADER = ["split", "method", "n", *(name.replace(",IoU=", " ") for name in _COLUMNS)]

FOLD_METRICS = (metrics.HEADLINE, "R@1,IoU=0.7", "mIoU", "balanced_recall")


def _shown_splits(summary: dict[str, Any]) -> list[str]:
    return [split for split in summary["splits"] if split != "val"] or list(summary["splits"])


def _row(split: str, method: str, scores: dict[str, float]) -> list[str]:
    """Blind baselines and runs of earlier releases have no mAP."""
    return [split, method, f"{scores['n']:,}", *(f"{scores[name]:.2f}" if name in scores else "" for name in _COLUMNS)]


def _presence_lines(summaries: Sequence[dict[str, Any]]) -> list[str]:
    lines = []
    for split in _shown_splits(summaries[0]):
        scores = [summary["splits"][split].get(metrics.PRESENCE) for summary in summaries]
        if None not in scores:
            mean = statistics.fmean(scores)
            lines.append(f"Presence AUROC on {split}, for a query's own video against another: {mean:.1f}")
    return lines


def _baseline_rows(summary: dict[str, Any], split: str) -> list[list[str]]:
    zero_shot = [_row(split, "zero-shot", summary["zero_shot"][split])] if "zero_shot" in summary else []
    return zero_shot + [
        _row(split, "blind: {} [{:g}, {:g}]".format(name, *blind["window"]), blind["splits"][split])
        for name, blind in summary["baselines"].items()
    ]


def _precision_lines(summaries: Sequence[dict[str, Any]]) -> list[str]:
    line = "Precision: {dtype} values, with products in {products} (model.precision={setting})."
    return sorted({line.format(**summary["precision"]) for summary in summaries if "precision" in summary})


def run_summary(summary: dict[str, Any]) -> str:
    """Every test split beside the blind baselines, and what the scores rest on."""
    rows = [_HEADER]
    for split in _shown_splits(summary):
        rows += [_row(split, summary["name"], summary["splits"][split]), *_baseline_rows(summary, split)]
    lines = [aligned(rows, left=2), "", *_presence_lines([summary])]
    for split, ratios in summary["discount_ratio"].items():
        if ratios[metrics.HEADLINE] is not None:
            lines.append(f"Discount ratio of {metrics.HEADLINE} on {split}: {ratios[metrics.HEADLINE]:.3f}")
    lines.append("Features: {name}, {width} wide.".format(**summary["features"]) + f" Seed {summary['seed']}.")
    if selection := summary.get("selection"):
        lines.append("Checkpoint: epoch {epoch}, chosen on val by {metric} ({score:.2f}).".format(**selection))
    return "\n".join(lines + _precision_lines([summary]) + summary["notes"])


def seeds_summary(summaries: Sequence[dict[str, Any]]) -> str:
    """As `run_summary`, for runs that differ only in their seed, with their mean and standard deviation."""
    first = summaries[0]
    rows = [_HEADER]
    for split in _shown_splits(first):
        scores = [summary["splits"][split] for summary in summaries]
        rows += [_row(split, f"{first['name']}, seed {s['seed']}", s["splits"][split]) for s in summaries]
        if len(scores) > 1:
            for name, of in (
                (f"mean of {len(scores)} seeds", statistics.fmean),
                ("standard deviation", statistics.stdev),
            ):
                shared = (key for key in _COLUMNS if all(key in own for own in scores))
                rows.append(
                    _row(split, name, {"n": scores[0]["n"]} | {key: of([s[key] for s in scores]) for key in shared})
                )
        rows += _baseline_rows(first, split)
    epochs = ", ".join(f"epoch {summary['selection']['epoch']} for seed {summary['seed']}" for summary in summaries)
    lines = [
        aligned(rows, left=2),
        "",
        *_presence_lines(summaries),
        "Features: {name}, {width} wide.".format(**first["features"]),
        f"Chosen on val by {first['selection']['metric']}: {epochs}.",
    ]
    return "\n".join(lines + _precision_lines(summaries) + first["notes"])


def folds_summary(settings: Sequence[dict[str, Any]]) -> str:
    def cell(scores: list[float]) -> str:
        return f"{statistics.fmean(scores):.1f}" + (f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else "")

    rows = [["setting", "n", "seeds", *(key.replace(",IoU=", " ") for key in FOLD_METRICS)]]
    for setting in settings:
        seeds = setting["seeds"].values()
        scores = (cell([seed[key] for seed in seeds]) for key in FOLD_METRICS)
        rows.append([setting["setting"], f"{int(setting['n']):,}", str(len(seeds)), *scores])
    note = "Each query of train and val is scored once, after the last epoch of a run that never saw its video."
    return f"{aligned(rows, left=1)}\n\n{note}"
