"""Finds and reads finished runs, joins those that differ only in their seed, and names them."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

from caem_jax import files, metrics
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.evaluation import published
from caem_jax.evaluation.run_metrics import RunMetrics
from caem_jax.evaluation.scored_file import FileFormats, NeverAsked, ScoredFile, score_predictions, with_absent
from caem_jax.keys import class_name
from caem_jax.readers.annotations import Query
from caem_jax.storage import source_code
from caem_jax.storage.run_folder import RunFolder

SEARCH_DEPTH = 5
# What reading a file of a run can raise, once it is cut short or edited.
UNREADABLE = (CaemError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
PARTS = {  # of the method, by the key that turns each off
    "tca.probability": "TCA",
    "caf.enabled": "CAF",
    "loss.contrast": "L_cl",
    "loss.word": "L_mlm",
    "model.offsets": "L_rlm",
}
_LIMITS = ("train.max_steps", "data.train_queries")  # A run with 0 is the whole one, and no label says that.
_AS_WRITTEN = FileFormats(unit="seconds", prediction_unit="seconds")


class FinishedRun:
    """A finished run. A damaged one raises one of `UNREADABLE` as it is opened."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.settings = folder.settings()
        self.metrics = RunMetrics.of(folder.metrics())
        self.code = folder.code()[-1]
        self.fingerprints = folder.fingerprints()
        if self.code["classes"]:
            self.fingerprints["code"] = files.digest(self.code["classes"])
        # A user's class is the same wherever its file lies.
        self._keys = {
            key.name: ",".join(map(class_name, value.split(","))) if isinstance(value, str) else value
            for key, value in sorted(self.settings.listing(), key=lambda pair: pair[0].name)
            if key.on_resume == "same" and key.name != "seed"
        }
        off = {key.name for key, value in self.settings.listing() if not value}
        if self.settings.model.backbone.name in ("curves", "detr"):
            off.discard("loss.word")  # Their recipes have no such loss to turn off.
        self.parts_off = [part for name, part in PARTS.items() if name in off]
        self.kept_splits = [split for split in self.metrics.splits if folder.truth(split).exists()]
        self.truth = functools.cache(lambda split: _AS_WRITTEN.annotations(folder.truth(split)))
        self.scored = functools.cache(self._scored)
        for split in set(self.metrics.shown_splits).intersection(self.kept_splits):
            self.scored(split, self.settings.scoring.rules, ())

    def identity(self, *but: str) -> dict[str, Any]:
        """All that decides the result, but for the seed and these keys."""
        return {name: value for name, value in (self._keys | self.fingerprints).items() if name not in but}

    @property
    def paper_name(self) -> str:
        backbone = class_name(self.settings.model.backbone.name)
        return published.paper_name(published.NETWORKS.get(backbone, backbone), self.parts_off)

    def train(self) -> list[Query]:
        with contextlib.suppress(*UNREADABLE):  # Only the audit and the densities need them.
            return self.truth("train").queries
        return []

    def lacks_features(self) -> bool:
        """Whether its report on the data counts any queries without them."""
        with contextlib.suppress(*UNREADABLE):
            checked = json.loads((self.folder.path / "check.json").read_bytes())
            return any(file["queries_without_features"] for file in checked["files"].values())
        return False

    def _scored(self, split: str, rules: metrics.Rules, absent: tuple[Query, ...]) -> ScoredFile:
        truth = with_absent(self.truth(split), absent, own_videos=True)
        path = self.folder.predictions(split)
        try:
            return score_predictions(truth, _AS_WRITTEN.predictions(path, truth), path, rules)
        except NeverAsked:
            shown = [name for name in self.kept_splits if name != "val"] or ["val"]
            written = ",".join(f"FOLDER/predictions/{name}.jsonl" for name in shown)
            raise CaemError(
                f"The run in {self.folder.path} was never asked these absent queries. Run `caem evaluate "
                f"--model={self.folder.path} --absent=FILE --output=FOLDER`. Then, in place of the run, give report "
                f"`{argument('rows', {'NAME': written})} {argument('annotations', str(truth.path.parent))}`."
            ) from None


def _run_folders(path: files.Path, depth: int = SEARCH_DEPTH) -> list[files.Path]:
    if not path.is_dir():
        return []
    if (path / "config.json").exists() and (path / "assets").exists():
        return [path]
    return [run for entry in files.visible_files(path) for run in _run_folders(entry, depth - 1)] if depth else []


def _find(paths: Sequence[files.Path]) -> list[RunFolder]:
    found = {path: _run_folders(path) for path in paths}
    for path in (path for path in paths if not found[path]):
        if written := sorted(map(str, path.glob("predictions/*.jsonl"))):
            raise CaemError(
                f"{path} is no run, but it holds predictions. Give those of the labelled splits among "
                f"{', '.join(written)}, with the run's truth/ as {argument('annotations')}."
            )
        raise CaemError(
            f"There is no run in {path}. Give folders that `train` or `sweep` wrote, or files of predictions."
        )
    return list(map(RunFolder, dict.fromkeys(run for runs in found.values() for run in runs)))


def _read(folders: Sequence[RunFolder]) -> tuple[list[FinishedRun], list[str]]:
    unfinished = [str(folder.path) for folder in folders if not folder.finished]
    warnings = [f"{path} has not finished, and is left out." for path in unfinished]
    runs = []
    for folder in (folder for folder in folders if folder.finished):
        try:
            runs.append(run := FinishedRun(folder))
        except UNREADABLE as error:
            reason = error if isinstance(error, CaemError | OSError) else f"It is damaged ({error!r})."
            if not runs and folder is folders[-1]:
                raise CaemError(f"The run in {folder.path} cannot be read. {reason}") from None
            warnings.append(f"{folder.path} cannot be read, and is left out. {reason}")
            continue
        if change := source_code.describe_change(run.code, run.settings):
            warnings.append(f"{folder.path} {change}")
    if not runs:
        raise CaemError(f"Training has not finished in {some_of(unfinished, 3)}. Repeat its command to finish it.")
    return runs, warnings


def load_runs(paths: Sequence[files.Path]) -> tuple[list[list[FinishedRun]], list[str]]:
    """The runs in or under `paths`, as each method's seeds, and warnings about them."""
    runs, warnings = _read(_find(paths))
    by_settings: dict[str, dict[int, FinishedRun]] = {}
    features: dict[str, set[str]] = {}
    for run in runs:
        # Runs of two versions may be seeds of one method, but not runs of one version with two networks.
        if len({other.code["fingerprint"] for other in runs if other.code["version"] == run.code["version"]}) > 1:
            run.fingerprints["network"] = run.code["fingerprint"]
        first = by_settings.setdefault(files.digest(run.identity()), {}).setdefault(run.settings.seed, run)
        if first is not run:
            warnings.append(f"{run.folder.path} repeats {first.folder.path}, seed and all, and is left out.")
        features.setdefault(run.settings.data.benchmark_name, set()).add(str(first.metrics.features))
    warnings += [
        f"The runs on {benchmark} use different features: {' and '.join(sorted(names))}. "
        "Features alone can move scores more than any method does."
        for benchmark, names in features.items()
        if len(names) > 1
    ]
    return [[seeds[seed] for seed in sorted(seeds)] for seeds in by_settings.values()], warnings


def label_among(run: FinishedRun, all_runs: Sequence[FinishedRun]) -> str:
    """The config's name, the parts that are off, and whatever else sets it apart from most of its namesakes."""
    own = run.identity()
    rivals = [other.identity() for other in all_runs if other.settings.name == run.settings.name]
    parts = [run.settings.name]
    if run.parts_off:
        parts.append(f"no {published.joined_parts(run.parts_off)}")
    # Fingerprints follow from the keys wherever a key differs, so they are named only where nothing else is.
    for keys in ([key for key in own if key not in run.fingerprints], list(run.fingerprints)):
        for key in keys:
            values = [other.get(key) for other in rivals if key not in PARTS or other.get(key)]
            value = own[key]
            is_unusual = 2 * values.count(value) <= len(values) or (key in _LIMITS and 0 in values)
            if is_unusual and (value or key not in (*PARTS, *_LIMITS)):
                parts.append(f"{key} {str(value)[:6]}" if key in run.fingerprints else f"{key}={value}")
        rivals = [other for other in rivals if all(other.get(key) == own[key] for key in keys)]
    return ", ".join(parts)
