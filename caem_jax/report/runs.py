"""Finds finished runs, and groups those that differ only in their seed."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from caem_jax import files, metrics
from caem_jax.config import loading
from caem_jax.errors import CaemError
from caem_jax.readers.annotations import Annotations, read_annotations
from caem_jax.readers.predictions import read_predictions
from caem_jax.report.tables import Estimate
from caem_jax.storage.run_folder import FREE_KEYS, RunFolder

SEARCH_DEPTH = 5
_SWITCHES = {
    "tca.probability": "TCA",
    "caf.enabled": "CAF",
    "loss.contrast": "L_cl",
    "loss.word": "L_mlm",
    "model.offsets": "L_rlm",
}


def parts_off(config: ConfigDict) -> list[str]:
    flat = loading.flatten(config.to_dict())
    return [name for key, name in _SWITCHES.items() if not flat[key]]


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.config, self.metrics = folder, folder.config(), folder.metrics()
        self.truth = functools.cache(self._truth)
        self.top_spans = functools.cache(self._top_spans)

    def settings(self) -> dict[str, Any]:
        """All that decides the result, but for the seed."""
        flat = loading.flatten(self.config.to_dict())
        ignored = {"seed", *FREE_KEYS, *loading.PATH_KEYS}
        return {key: value for key, value in flat.items() if key not in ignored} | self.folder.fingerprints()

    def _truth(self, split: str) -> Annotations:
        return read_annotations(self.folder.truth(split))

    def _top_spans(self, split: str) -> np.ndarray:
        """[n, 1, 2] in seconds, in the order of `truth`."""
        spans = {p.qid: p.spans[0][:2] for p in read_predictions(self.folder.predictions(split))}
        return np.array([[spans.get(query.qid, (np.nan, np.nan))] for query in self.truth(split).queries])

    def examples(self) -> dict[str, Any]:
        return json.loads(self.folder.examples_file.read_bytes())


@dataclasses.dataclass
class Group:
    """One method on one data set, over its seeds."""

    label: str
    runs: list[Run]

    @property
    def config(self) -> ConfigDict:
        return self.runs[0].config

    @property
    def features(self) -> dict[str, Any]:
        return self.runs[0].metrics["features"]

    @property
    def splits(self) -> list[str]:
        """The test splits, or val where there are none."""
        return [split for split in self.runs[0].metrics["splits"] if split != "val"] or ["val"]

    def scores(self, split: str, metric: str) -> list[float]:
        return [run.metrics["splits"][split][metric] for run in self.runs]

    def discount(self, split: str) -> Estimate | None:
        ratios = [run.metrics["discount_ratio"].get(split, {}).get(metrics.HEADLINE) for run in self.runs]
        return None if None in ratios else Estimate.over_seeds(ratios, digits=2)

    def per_query(self, split: str) -> metrics.PerQuery:
        """Each query's top-1 scores, averaged over the seeds."""
        queries = self.runs[0].truth(split).queries
        windows, durations = [q.windows for q in queries], np.array([q.duration for q in queries])
        by_seed = [metrics.score_queries(run.top_spans(split), windows, durations) for run in self.runs]
        return {name: np.mean([scores[name] for scores in by_seed], axis=0) for name in by_seed[0] if "@5" not in name}


def _run_folders(path: files.Path, depth: int) -> Iterator[RunFolder]:
    if (path / "config.json").exists() and (path / "assets").exists():
        yield RunFolder(path)
    elif depth:
        for entry in files.visible_files(path):
            yield from _run_folders(entry, depth - 1) if entry.is_dir() else ()


def load_groups(paths: Sequence[files.PathLike]) -> tuple[list[Group], list[str]]:
    """The groups in or under `paths`, and warnings about them."""
    folders: dict[files.Path, RunFolder] = {}
    for path in map(files.absolute, paths):
        if not (found := list(_run_folders(path, SEARCH_DEPTH)) if path.is_dir() else []):
            raise CaemError(f"There is no run in {path}. Give folders that `train` or `sweep` wrote.")
        folders |= {folder.path: folder for folder in found}
    warnings = [
        f"{folder.path} has not finished, and is left out." for folder in folders.values() if not folder.finished
    ]
    by_settings: dict[str, dict[int, Run]] = {}
    for run in (Run(folder) for folder in folders.values() if folder.finished):
        first = by_settings.setdefault(files.digest(run.settings()), {}).setdefault(run.config.seed, run)
        if first is not run:
            warnings.append(f"{run.folder.path} repeats {first.folder.path}, seed and all, and is left out.")
    if not by_settings:
        raise CaemError(f"No run in {', '.join(map(str, paths))} has finished. Run its train command again.")
    members = [[runs[seed] for seed in sorted(runs)] for runs in by_settings.values()]
    groups = [Group(_label(runs[0], [others[0] for others in members]), runs) for runs in members]
    return groups, warnings + _feature_warnings(groups)


def feature_name(features: dict[str, Any]) -> str:
    return f"{features['name']} ({features['width']} wide, {features['fingerprint'][:6]})"


def _feature_warnings(groups: list[Group]) -> list[str]:
    by_benchmark: dict[str, set[str]] = {}
    for group in groups:
        by_benchmark.setdefault(group.config.data.benchmark, set()).add(feature_name(group.features))
    return [
        f"The runs on {benchmark} use different features: {' and '.join(sorted(names))}. "
        "Features alone can move scores more than any method does."
        for benchmark, names in by_benchmark.items()
        if len(names) > 1
    ]


def _label(run: Run, all_runs: list[Run]) -> str:
    """The config's name, the parts that are off, and whatever else sets it apart from most of its namesakes."""
    own = run.settings()
    off = parts_off(run.config)
    namesakes = [other.settings() for other in all_runs if other.config.name == run.config.name]
    parts = [run.config.name, *(["no " + " / ".join(off).replace("L_cl / L_mlm", "SCL")] if off else [])]
    for key, value in own.items():
        values = [other[key] for other in namesakes if key not in _SWITCHES or other[key]]
        if 2 * values.count(value) <= len(values) and (key not in _SWITCHES or value):
            parts.append(f"{key}={value}" if "." in key else f"{key} {value[:6]}")
    return ", ".join(parts)
