"""Scores as plain text, for the terminal."""

from collections.abc import Sequence
from typing import Any

from caem_jax import metrics

_COLUMNS = (
    "R@1,IoU=0.3",
    "R@1,IoU=0.5",
    "R@1,IoU=0.7",
    "dR@1,IoU=0.5",
    "dR@1,IoU=0.7",
    "R@5,IoU=0.5",
    "mIoU",
)


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns padded to one width: the first `left` to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell.ljust(w) if at < left else cell.rjust(w) for at, (cell, w) in enumerate(zip(row, widths, strict=True))]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def run_summary(summary: dict[str, Any]) -> str:
    """Every test split beside the blind baselines, and what the scores rest on."""
    rows = [["split", "method", "n", *(name.replace(",IoU=", " ") for name in _COLUMNS)]]
    for split in [split for split in summary["splits"] if split != "val"] or list(summary["splits"]):
        methods = {summary["name"]: summary["splits"][split]}
        for name, blind in summary["baselines"].items():
            methods["blind: {} [{:g}, {:g}]".format(name, *blind["window"])] = blind["splits"][split]
        rows += [
            [split, name, f"{s['n']:,}", *(f"{s[column]:.2f}" for column in _COLUMNS)] for name, s in methods.items()
        ]
    lines = [aligned(rows, left=2), ""]
    for split, ratios in summary["discount_ratio"].items():
        if ratios[metrics.HEADLINE] is not None:
            lines.append(f"Discount ratio of {metrics.HEADLINE} on {split}: {ratios[metrics.HEADLINE]:.3f}")
    lines.append("Features: {name}, {width} wide.".format(**summary["features"]) + f" Seed {summary['seed']}.")
    if selection := summary.get("selection"):
        lines.append("Checkpoint: epoch {epoch}, chosen on val by {metric} ({score:.2f}).".format(**selection))
    return "\n".join(lines + summary["notes"])
