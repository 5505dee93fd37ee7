"""Finds finished runs, and groups those that differ only in their seed."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax import files, metrics
from caem_jax.config import schema
from caem_jax.config.flat import flatten
from caem_jax.config.parts import class_name
from caem_jax.errors import CaemError
from caem_jax.evaluation.audit import blind_label
from caem_jax.readers.annotations import Annotations, Query, read_annotations
from caem_jax.readers.predictions import read_predictions
from caem_jax.report.methods import Method
from caem_jax.report.tables import Estimate
from caem_jax.storage.run_folder import RunFolder

SEARCH_DEPTH = 5
# What reading a file of a run can raise, once it is cut short or edited.
UNREADABLE = (CaemError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SWITCHES = {
    "tca.probability": "TCA",
    "caf.enabled": "CAF",
    "loss.contrast": "L_cl",
    "loss.word": "L_mlm",
    "model.offsets": "L_rlm",
}


def parts_off(config: ConfigDict) -> list[str]:
    flat = flatten(config.to_dict())
    if flat["model.backbone"] == "curves":
        flat.pop("loss.word", None)  # It has no such loss to turn off.
    return [name for key, name in _SWITCHES.items() if not flat.get(key, True)]


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.config, self.metrics = folder, folder.config(), folder.metrics()
        self.truth = functools.cache(self._truth)
        self.top_spans = functools.cache(self._top_spans)

    def settings(self) -> dict[str, Any]:
        """All that decides the result, but for the seed."""
        flat = flatten(self.config.to_dict())
        ignored = {"seed", *schema.keys_with("any"), *schema.keys_with("same content")}
        # A user's class is the same wherever its file lies.
        flat |= {key: ",".join(map(class_name, v.split(","))) for key, v in flat.items() if isinstance(v, str)}
        return {key: value for key, value in flat.items() if key not in ignored} | self.folder.fingerprints()

    @functools.cached_property
    def kept_splits(self) -> list[str]:
        """The scored splits whose truth it kept. A part of a split, such as its unseen videos, has only scores."""
        return [split for split in self.metrics["splits"] if self.folder.truth(split).exists()]

    def _truth(self, split: str) -> Annotations:
        return read_annotations(self.folder.truth(split), unit="seconds")

    def _top_spans(self, split: str) -> np.ndarray:
        """[n, 1, 2] in seconds, in the order of `truth`."""
        spans = {p.qid: p.spans[0][:2] for p in read_predictions(self.folder.predictions(split)) if p.spans}
        return np.array([[spans.get(query.qid, (np.nan, np.nan))] for query in self.truth(split).queries])

    def examples(self) -> dict[str, Any]:
        return json.loads(self.folder.examples_file.read_bytes())


@dataclasses.dataclass
class Group(Method):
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

    @property
    def benchmark(self) -> str:
        return class_name(self.config.data.benchmark)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for run in self.runs for note in run.metrics["notes"]))

    @property
    def computed_with(self) -> list[str]:
        line = "{precision[dtype]} values, products in {precision[products]} and data on the {placement}, on {devices}"
        recorded = (run.metrics for run in self.runs if {"precision", "placement"} <= run.metrics.keys())
        return list(dict.fromkeys(line.format(**each) for each in recorded))

    @property
    def is_made_up(self) -> bool:
        return bool(self.runs[0].metrics.get("made_up", any("data is made up" in note for note in self.notes)))

    @property
    def lambda_splits(self) -> list[str]:
        """The splits that every seed scored over the grid of λ."""
        curves = [run.metrics.get("by_lambda", {}) for run in self.runs]
        return [split for split in curves[0] if all(each.get(split) for each in curves)]

    def scores(self, split: str, metric: str) -> list[float]:
        scores = [run.metrics["splits"].get(split, {}).get(metric) for run in self.runs]
        return [score for score in scores if score is not None]

    def metric_names(self, split: str) -> list[str]:
        return [name for name in self.runs[0].metrics["splits"][split] if name != "n"]

    def discount(self, split: str) -> Estimate | None:
        ratios = [run.metrics["discount_ratio"].get(split, {}).get(metrics.HEADLINE) for run in self.runs]
        return None if None in ratios else Estimate.over_seeds(ratios, digits=2)

    def baselines(self, split: str) -> dict[str, dict[str, float]]:
        own = self.runs[0].metrics
        return ({"zero-shot": own["zero_shot"][split]} if "zero_shot" in own else {}) | {
            blind_label(name, baseline["window"]): baseline["splits"][split]
            for name, baseline in own["baselines"].items()
            if split in baseline["splits"]
        }

    def queries(self, split: str) -> list[Query]:
        if split != "train":
            return self.runs[0].truth(split).queries if all(split in run.kept_splits for run in self.runs) else []
        for run in self.runs:
            with contextlib.suppress(*UNREADABLE):
                return run.truth(split).queries
        return []

    def seed_spans(self, split: str) -> Float[np.ndarray, "seeds n 2"]:
        return np.array([run.top_spans(split)[:, 0] for run in self.runs])

    def seed_scores(self, split: str) -> list[metrics.PerQuery]:
        """Of the best span only."""
        queries = self.queries(split)
        windows, durations = [q.windows for q in queries], np.array([q.duration for q in queries])
        by_seed = [metrics.score_queries(run.top_spans(split), windows, durations) for run in self.runs]
        return [{name: values for name, values in scores.items() if "@5" not in name} for scores in by_seed]


def _read_whole(run: Run) -> list[object]:
    """Reads all that the tables need, so that a damaged run fails here and alone."""
    group = Group("", [run])
    parts: list[object] = [run.settings(), feature_name(group.features), group.notes, group.lambda_splits]
    parts += group.computed_with
    for split in group.splits:
        parts += [group.discount(split), group.baselines(split), group.scores(split, "n")[0]]
        if split in run.kept_splits:
            parts.append(run.top_spans(split))
    return parts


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
            raise CaemError(
                f"There is no run in {path}. Give folders that `train` or `sweep` wrote, or files of predictions."
            )
        folders |= {folder.path: folder for folder in found}
    warnings = [
        f"{folder.path} has not finished, and is left out." for folder in folders.values() if not folder.finished
    ]
    by_settings: dict[str, dict[int, Run]] = {}
    for folder in (folder for folder in folders.values() if folder.finished):
        try:
            _read_whole(run := Run(folder))
        except UNREADABLE as error:
            reason = error if isinstance(error, CaemError | OSError) else f"It is damaged ({error!r})."
            warnings.append(f"{folder.path} cannot be read, and is left out. {reason}")
            continue
        first = by_settings.setdefault(files.digest(run.settings()), {}).setdefault(run.config.seed, run)
        if first is not run:
            warnings.append(f"{run.folder.path} repeats {first.folder.path}, seed and all, and is left out.")
    if not by_settings:
        raise CaemError(
            f"No run in {', '.join(map(str, paths))} has finished and can be read. Run its train command again. "
            + warnings[-1]
        )
    members = [[runs[seed] for seed in sorted(runs)] for runs in by_settings.values()]
    groups = [Group(_label(runs[0], [others[0] for others in members]), runs) for runs in members]
    return groups, warnings + _feature_warnings(groups)


def feature_name(features: dict[str, Any]) -> str:
    return f"{features['name']} ({features['width']} wide, {features['fingerprint'][:6]})"


def _feature_warnings(groups: list[Group]) -> list[str]:
    by_benchmark: dict[str, set[str]] = {}
    for group in groups:
        by_benchmark.setdefault(group.benchmark, set()).add(feature_name(group.features))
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
    rivals = [other.settings() for other in all_runs if other.config.name == run.config.name]
    parts = [run.config.name, *(["no " + " / ".join(off).replace("L_cl / L_mlm", "SCL")] if off else [])]
    fingerprints = run.folder.fingerprints()
    # Fingerprints follow from the keys wherever a key differs, so they are named only where nothing else is.
    for keys in ([key for key in own if key not in fingerprints], list(fingerprints)):
        for key in keys:
            values = [other.get(key) for other in rivals if key not in _SWITCHES or other.get(key)]
            if 2 * values.count(value := own[key]) <= len(values) and (key not in _SWITCHES or value):
                parts.append(f"{key} {str(value)[:6]}" if key in fingerprints else f"{key}={value}")
        rivals = [other for other in rivals if all(other.get(key) == own[key] for key in keys)]
    return ", ".join(parts)
