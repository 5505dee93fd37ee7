"""Lays a study out as run folders, which studies share wherever their configs are equal."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading
from caem_jax.config.flat import flatten
from caem_jax.config.keys import RunSettings
from caem_jax.errors import CaemError
from caem_jax.experiments.studies import STUDIES, Arm
from caem_jax.storage.seeds_folder import seed_folder

_LONGEST_NAME = 200


class PlannedRun(NamedTuple):
    config: ConfigDict
    folder: files.Path


def with_grid(arms: Sequence[Arm], grid: Mapping[str, Sequence[Any]]) -> list[Arm]:
    """Each arm with every combination of the grid's values."""
    for name, values in grid.items():
        if isinstance(values, str) or not len(values):
            raise CaemError(f"The grid needs a list of values for {name}.")
        if name == "seed":
            raise CaemError("Seeds are not part of a grid. Give them with --seeds.")
    combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [arm._replace(overrides={**arm.overrides, **changes}) for arm in arms for changes in combinations]


def _folder_name(changes: Mapping[str, Any]) -> str:
    """Readable, and where that loses something, made unique by a fingerprint."""
    whole = ",".join(f"{name}={value}" for name, value in sorted(changes.items()))
    shown = ",".join(f"{name}={re.split('[/:]', str(value))[-1]}" for name, value in sorted(changes.items()))
    plain = re.sub(r"[^\w.,=+-]", "_", shown).lower()[:_LONGEST_NAME]
    keeps_case = all(str(value) == str(value).lower() for value in changes.values() if isinstance(value, str))
    return plain or "full" if plain == whole.lower() and keeps_case else f"{plain}-{files.digest(whole)[:8]}"


def plan(
    spec: str, overrides: Mapping[str, Any], study: str | Sequence[Arm], seeds: Sequence[int], workdir: files.PathLike
) -> list[PlannedRun]:
    """The runs of a study, or of a list of arms, seed by seed, so that a sweep cut short has whole comparisons."""
    settings = {}
    for arm in STUDIES[study] if isinstance(study, str) else study:
        with_variant = f"{spec}{',' if ':' in spec else ':'}{arm.variant}" if arm.variant else spec
        base = loading.load_config(with_variant, overrides)
        config = loading.with_overrides(base, arm.overrides)
        before, after = flatten(base.to_dict()), flatten(config.to_dict())
        changes = {name: after[name] for name in arm.overrides if before.get(name) != after[name]}
        if not isinstance(study, str):
            loading.warn_of_unused(after, changes)
        name = re.sub(r"\W+", "-", RunSettings.of(base).name)
        settings[files.absolute(workdir) / name / _folder_name(changes)] = config
    return [
        PlannedRun(loading.with_overrides(config, {"seed": seed}), seed_folder(folder, seed))
        for seed in dict.fromkeys(seeds)
        for folder, config in settings.items()
    ]
