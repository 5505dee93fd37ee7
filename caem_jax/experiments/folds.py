"""Cross-validation over videos, which chooses among settings without the test splits."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

from caem_jax import metrics
from caem_jax.columns import aligned
from caem_jax.config.flat import flatten
from caem_jax.errors import CaemError
from caem_jax.experiments.studies import Arm
from caem_jax.experiments.sweep import PlannedRun, with_grid
from caem_jax.storage.run_folder import RunFolder

SHOWN = (metrics.HEADLINE, "R@1,IoU=0.7", "mIoU", "balanced_recall")
_FOLD_KEYS = ("data.folds", "data.fold")


def with_folds(arms: Sequence[Arm], folds: int) -> list[Arm]:
    if any(name in arm.overrides for arm in arms for name in _FOLD_KEYS):
        raise CaemError("--folds sets data.folds and data.fold. Leave them out of the grid.")
    return with_grid(arms, {"data.folds": [folds], "data.fold": range(folds)})


def _last_validation(run: PlannedRun) -> dict[str, float]:
    """The best epoch's score would be too high, since that epoch is chosen on the same fold."""
    return [row for row in RunFolder(run.folder).log() if row["split"] == "val"][-1]


def cross_validated(runs: Sequence[PlannedRun]) -> list[dict[str, Any]]:
    """For each setting: its name, its number of queries, and each seed's scores over the queries of all folds."""
    grouped: dict[str, dict[int, list[dict[str, float]]]] = collections.defaultdict(dict)
    configs = [flatten(run.config.to_dict()) for run in runs]
    for run, own in zip(runs, configs, strict=True):
        alike = [other for other in configs if other["name"] == own["name"]]
        varied = (key for key in own if key not in (*_FOLD_KEYS, "seed") and any(c.get(key) != own[key] for c in alike))
        name = " ".join([own["name"], *(f"{key}={own[key]}" for key in varied)])
        grouped[name].setdefault(own["seed"], []).append(_last_validation(run))
    return [
        {
            "setting": name,
            "n": sum(fold["n"] for fold in next(iter(seeds.values()))),
            "seeds": {
                seed: {key: statistics.fmean([f[key] for f in folds], [f["n"] for f in folds]) for key in SHOWN}
                for seed, folds in seeds.items()
            },
        }
        for name, seeds in grouped.items()
    ]


def describe_folds(settings: Sequence[dict[str, Any]]) -> str:
    def cell(scores: list[float]) -> str:
        return f"{statistics.fmean(scores):.1f}" + (f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else "")

    rows = [["setting", "n", "seeds", *(key.replace(",IoU=", " ") for key in SHOWN)]]
    for setting in settings:
        seeds = setting["seeds"].values()
        scores = (cell([seed[key] for seed in seeds]) for key in SHOWN)
        rows.append([setting["setting"], f"{int(setting['n']):,}", str(len(seeds)), *scores])
    note = "Each query of train and val is scored once, after the last epoch of a run that never saw its video."
    return f"{aligned(rows, left=1)}\n\n{note}"
