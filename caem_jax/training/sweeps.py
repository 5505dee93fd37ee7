"""Lays a study or a grid out as run folders, trains them, and sums up a cross-validation."""

import collections
import contextlib
import itertools
import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from caem_jax import devices, files
from caem_jax.config.loading import read_settings, warn_of_unused
from caem_jax.config.settings import Layer
from caem_jax.errors import CaemError, DoesNotFit, argument
from caem_jax.evaluation.summary import FOLD_METRICS
from caem_jax.storage.run_folder import RunFolder, seed_folder
from caem_jax.training.records import Run
from caem_jax.training.run import RunOptions, train_runs
from caem_jax.training.studies import STUDIES, Arm

logger = logging.getLogger(__name__)

_FOLD_KEYS = ("data.folds", "data.fold")
_LONGEST_NAME = 200
# These describe the data, the device and each epoch.
_NARRATORS = [logging.getLogger(f"caem_jax.training.{name}") for name in ("run", "data", "seed")]


def with_grid(arms: Sequence[Arm], grid: Mapping[str, Sequence[Any]]) -> list[Arm]:
    """Each arm with every combination of the grid's values."""
    for name, values in grid.items():
        if isinstance(values, str) or not len(values):
            raise CaemError(f"The grid needs a list of values for {name}.")
        if name == "seed":
            raise CaemError(f"Seeds are not part of a grid. Give them with {argument('seeds')}.")
    combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [arm._replace(overrides={**arm.overrides, **changes}) for arm in arms for changes in combinations]


def _folder_name(changes: Mapping[str, Any]) -> str:
    """Readable, and where that loses something, made unique by a fingerprint."""
    whole = ",".join(f"{name}={value}" for name, value in sorted(changes.items()))
    shown = ",".join(f"{name}={re.split('[/:]', str(value))[-1]}" for name, value in sorted(changes.items()))
    plain = re.sub(r"[^\w.,=+-]", "_", shown).lower()[:_LONGEST_NAME]
    keeps_case = all(str(value) == str(value).lower() for value in changes.values() if isinstance(value, str))
    return plain or "full" if plain == whole.lower() and keeps_case else f"{plain}-{files.digest(whole)[:8]}"


def plan_sweep(
    spec: str,
    overrides: Mapping[str, Any],
    workdir: files.PathLike,
    study: str | None,
    grid: Mapping[str, Sequence[Any]],
    folds: int | None,
    seeds: Sequence[int],
) -> list[Run]:
    """The runs come seed by seed, so that a sweep cut short has whole comparisons."""
    if study is not None and study not in STUDIES:
        raise CaemError(f"There is no study {study!r}. Choose among {', '.join(STUDIES)}.")
    arms = with_grid(STUDIES[study] if study else [Arm()], grid)
    if folds:
        if grid.keys() & set(_FOLD_KEYS):
            raise CaemError(f"{argument('folds')} sets data.folds and data.fold. Leave them out of the grid.")
        arms = with_grid(arms, {"data.folds": [folds], "data.fold": range(folds)})
    by_folder = {}
    for arm in arms:
        base = read_settings(f"{spec}{',' if ':' in spec else ':'}{arm.variant}" if arm.variant else spec, overrides)
        if arm.variant and arm.variant not in re.split("[:,]", base.name):  # The user's own name serves every arm.
            base = base.changed({"name": f"{base.name}:{arm.variant}"})
        settings = base.under(Layer("the sweep", arm.overrides, is_chosen=True)).checked()
        before = {key.name: value for key, value in base.listing()}
        changes = {
            key.name: x for key, x in settings.listing() if key.name in arm.overrides and x != before.get(key.name)
        }
        warn_of_unused(settings, changes.keys() & grid.keys())
        by_folder[files.absolute(workdir) / re.sub(r"\W+", "-", base.name) / _folder_name(changes)] = settings
    return [
        Run(settings.changed({"seed": seed}), RunFolder(seed_folder(folder, seed)))
        for seed in dict.fromkeys(seeds)
        for folder, settings in by_folder.items()
    ]


def _train_group(group: Sequence[Run], options: RunOptions) -> None:
    folders = {run.settings.seed: run.folder.path for run in group}
    try:
        train_runs(group[0].settings, folders, options)
    except DoesNotFit:
        if len(group) == 1:
            raise
        logger.info("These seeds do not fit on a device together, so they train one after another.")
        for seed, path in folders.items():
            train_runs(group[0].settings, {seed: path}, options)


def train_sweep(runs: Sequence[Run], together: bool | None, options: RunOptions) -> None:
    """By default seeds train together on an accelerator, which one run cannot fill. A CPU gains little from it."""
    if together is None:
        together = devices.memory_limit() is not None
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.folder.path.parent if together else run.folder.path].append(run)
    first_to_train = next((group for group in groups.values() if not all(run.folder.finished for run in group)), None)
    for number, (folder, group) in enumerate(groups.items(), 1):
        logger.info("%s %d of %d: %s", "Setting" if together else "Run", number, len(groups), folder)
        # One run tells what all have in common. Each keeps its own check.json and log.jsonl.
        with contextlib.ExitStack() as stack:
            for narrator in () if group is first_to_train else _NARRATORS:
                stack.callback(narrator.setLevel, narrator.level)
                narrator.setLevel(max(narrator.getEffectiveLevel(), logging.WARNING))
            _train_group(group, options)


def _last_validation(run: Run) -> dict[str, float]:
    """The best epoch's score would be too high, since that epoch is chosen on the same fold."""
    return [row for row in run.folder.log() if row["split"] == "val"][-1]


def cross_validated(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each setting: its name, its number of queries, and each seed's scores over the queries of all folds."""
    grouped: dict[str, dict[int, list[dict[str, float]]]] = collections.defaultdict(dict)
    for run in runs:
        own = run.settings
        namesakes = [other.settings for other in runs if other.settings.name == own.name]
        varied = {key.name: value for other in namesakes for key, value, _ in own.differences(other)}
        shown = [f"{name}={value}" for name, value in sorted(varied.items()) if name not in (*_FOLD_KEYS, "seed")]
        grouped[" ".join([own.name, *shown])].setdefault(own.seed, []).append(_last_validation(run))
    return [
        {
            "setting": name,
            "n": sum(fold["n"] for fold in next(iter(seeds.values()))),
            "seeds": {
                seed: {
                    key: statistics.fmean([f[key] for f in folds], [f["n"] for f in folds])
                    for key in FOLD_METRICS
                    if all(key in f for f in folds)
                }
                for seed, folds in seeds.items()
            },
        }
        for name, seeds in grouped.items()
    ]
