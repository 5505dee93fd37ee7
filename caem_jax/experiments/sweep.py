"""Lays a study out as run folders, which studies share wherever their configs are equal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading
from caem_jax.experiments.studies import STUDIES
from caem_jax.storage.seeds_folder import seed_folder


class PlannedRun(NamedTuple):
    config: ConfigDict
    folder: files.Path


def plan(
    spec: str, overrides: Mapping[str, Any], study: str, seeds: Sequence[int], workdir: files.PathLike
) -> list[PlannedRun]:
    """The runs of a study, seed by seed, so that a sweep cut short has whole comparisons."""
    runs = {}
    for seed in seeds:
        for arm in STUDIES[study]:
            with_variant = f"{spec}{',' if ':' in spec else ':'}{arm.variant}" if arm.variant else spec
            base = loading.load_config(with_variant, overrides)
            before = loading.flatten(base.to_dict())
            changes = [f"{key}={value}" for key, value in sorted(arm.overrides.items()) if before[key] != value]
            name = re.sub(r"\W+", "-", base.name)
            folder = seed_folder(files.absolute(workdir) / name / (",".join(changes).lower() or "full"), seed)
            runs[folder] = PlannedRun(loading.with_overrides(base, {**arm.overrides, "seed": seed}), folder)
    return list(runs.values())
