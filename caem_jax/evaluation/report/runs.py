"""A row of a report, and the finished runs that make one where they differ only in their seed."""

import abc
import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files, metrics
from caem_jax.config.settings import Settings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.errors import CaemError
from caem_jax.evaluation.audit import blind_label, score_window
from caem_jax.evaluation.report.tables import Estimate
from caem_jax.evaluation.scored_file import NeverAsked, ScoredFile, read_for, score_predictions, with_absent
from caem_jax.keys import class_name
from caem_jax.metrics import over_seeds
from caem_jax.readers.annotations import Annotations, Query, read_annotations
from caem_jax.storage import source_code
from caem_jax.storage.run_folder import RunFolder


class Method(abc.ABC):
    label: str
    rules: metrics.Rules
    is_named: bool = False  # whether the user chose its label

    @property
    @abc.abstractmethod
    def benchmark(self) -> str: ...

    @property
    @abc.abstractmethod
    def splits(self) -> list[str]:
        """The splits that it has scores on."""

    @property
    @abc.abstractmethod
    def notes(self) -> list[str]:
        """What must be said beside its scores."""

    @property
    def features(self) -> dict[str, Any]:
        """Empty where they are unknown."""
        return {}

    @property
    def computed_with(self) -> list[str]:
        """The precision, placement and devices of its runs, where they were recorded."""
        return []

    @property
    def is_made_up(self) -> bool:
        return False

    @abc.abstractmethod
    def scores(self, split: str, metric: str) -> list[float]:
        """One for each seed, or none if it lacks the metric."""

    @abc.abstractmethod
    def metric_names(self, split: str) -> list[str]: ...

    @abc.abstractmethod
    def discount(self, split: str) -> Estimate | None: ...

    @abc.abstractmethod
    def baselines(self, split: str) -> dict[str, dict[str, float]]:
        """The scores of answers that need no training, by their labels."""

    @abc.abstractmethod
    def queries(self, split: str) -> list[Query]:
        """The true moments of a split or of "train", or none if they were not kept."""

    @abc.abstractmethod
    def truth(self, split: str) -> Annotations:
        """Of a split that has `queries`."""

    @abc.abstractmethod
    def seeds(self, split: str) -> list[ScoredFile]:
        """Each seed's predictions, scored against `truth`."""

    def seed_spans(self, split: str) -> Float[np.ndarray, "seeds queries 2"]:
        """The best span for each of `queries`, in seconds."""
        return np.array([seed.spans[:, 0, :2] for seed in self.seeds(split)])

    def seed_scores(self, split: str) -> list[metrics.PerQuery]:
        return [seed.scores for seed in self.seeds(split)]

    def usual_discount(self, split: str) -> Estimate | None:
        """From its scores, where the split is a usual shift of another that it has."""
        plain = dict(USUAL_SHIFTS).get(split)
        if plain is None or plain not in self.splits:
            return None
        ratio = metrics.discount_ratio(*(float(np.mean(self.scores(s, metrics.HEADLINE))) for s in (plain, split)))
        return None if ratio is None else Estimate(ratio, digits=2)

    def per_query(self, split: str) -> metrics.PerQuery:
        """Each query's scores, averaged over the seeds."""
        return over_seeds(self.seed_scores(split))

    def has_positions(self, split: str) -> bool:
        """Whether its moments can be placed as shares of their videos."""
        queries = self.queries(split)
        return bool(queries) and all(query.windows and query.duration > 0 for query in queries)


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


def parts_off(settings: Settings) -> list[str]:
    off = [key.name for key, value in settings.listing() if not value]
    if settings.model.backbone.name in ("curves", "detr") and "loss.word" in off:
        off.remove("loss.word")  # Their recipes have no such loss to turn off.
    return [label for name, label in _SWITCHES.items() if name in off]


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.settings = folder.settings()
        self.metrics = folder.metrics()
        self.code = folder.code()[-1]
        self.fingerprints = folder.fingerprints()
        if self.code["classes"]:
            self.fingerprints["code"] = files.digest(self.code["classes"])
        self.truth = functools.cache(self._truth)
        self.scored = functools.cache(self._scored)

    def identity(self) -> dict[str, Any]:
        """All that decides the result, but for the seed. A user's class is the same wherever its file lies."""
        return {
            key.name: ",".join(map(class_name, value.split(","))) if isinstance(value, str) else value
            for key, value in sorted(self.settings.listing(), key=lambda pair: pair[0].name)
            if key.on_resume == "same" and key.name != "seed"
        } | self.fingerprints

    @functools.cached_property
    def kept_splits(self) -> list[str]:
        """The scored splits whose truth it kept. A part of a split, such as its unseen videos, has only scores."""
        return [split for split in self.metrics["splits"] if self.folder.truth(split).exists()]

    def _truth(self, split: str) -> Annotations:
        return read_annotations(self.folder.truth(split), unit="seconds")

    def _scored(self, split: str, rules: metrics.Rules, absent: tuple[Query, ...]) -> ScoredFile:
        truth = with_absent(self.truth(split), absent, own_videos=True)
        path = self.folder.predictions(split)
        try:
            return score_predictions(truth, read_for(truth, path, unit="seconds"), path, rules)
        except NeverAsked:
            shown = [name for name in self.kept_splits if name != "val"] or ["val"]
            written = ",".join(f"FOLDER/predictions/{name}.jsonl" for name in shown)
            raise CaemError(
                f"The run in {self.folder.path} was never asked these absent queries. Run `caem evaluate "
                f"--model={self.folder.path} --absent=FILE --output=FOLDER`. Then, in place of the run, give report "
                f"`--row=NAME={written} --annotations={truth.path.parent}`."
            ) from None

    def examples(self) -> dict[str, Any]:
        return json.loads(self.folder.examples_file.read_bytes())


@dataclasses.dataclass
class Group(Method):
    """One method on one data set, over its seeds. What its runs did not score by these rules is scored afresh."""

    label: str
    runs: list[Run]
    rules: metrics.Rules
    absent: tuple[Query, ...] = ()

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def features(self) -> dict[str, Any]:
        return self.runs[0].metrics["features"]

    @property
    def splits(self) -> list[str]:
        """The test splits, or val where there are none."""
        return [split for split in self.runs[0].metrics["splits"] if split != "val"] or ["val"]

    @property
    def benchmark(self) -> str:
        return self.settings.data.benchmark_name

    @property
    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(note for run in self.runs for note in run.metrics["notes"]))
        if (kept := self.settings.scoring.rules.depth) < self.rules.depth:
            notes.append(f"A run keeps {kept} spans for each query. For higher ranks, use `caem evaluate --ranks`.")
        return notes

    @property
    def _is_as_stored(self) -> bool:
        """Whether the scores that its runs stored mean the same under `rules`."""
        own = self.settings.scoring.rules
        return not self.absent and own._replace(ious=self.rules.ious, ranks=self.rules.ranks) == self.rules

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
        if (None in scores or not self._is_as_stored) and self.queries(split) and metric in self.seeds(split)[0].scores:
            return [float(np.nanmean(seed[metric])) for seed in self.seed_scores(split) if metric in seed]
        return [score for score in scores if score is not None]

    def metric_names(self, split: str) -> list[str]:
        fresh = self.seeds(split)[0].scores if self.queries(split) else {}
        return [name for name in self.runs[0].metrics["splits"][split] | fresh if name != "n"]

    def discount(self, split: str) -> Estimate | None:
        if not self._is_as_stored:
            return self.usual_discount(split)
        ratios = [run.metrics["discount_ratio"].get(split, {}).get(metrics.HEADLINE) for run in self.runs]
        return None if None in ratios else Estimate.over_seeds(ratios, digits=2)

    def baselines(self, split: str) -> dict[str, dict[str, float]]:
        own = self.runs[0].metrics
        found = {"zero-shot": own["zero_shot"][split]} if "zero_shot" in own and self._is_as_stored else {}
        for name, blind in own["baselines"].items():
            if queries := self.queries(split):
                scores = metrics.summarise(score_window(blind["window"], queries, self.rules))
                found[blind_label(name, blind["window"])] = scores
        return found

    def queries(self, split: str) -> list[Query]:
        if split != "train":
            return self.runs[0].truth(split).queries if all(split in run.kept_splits for run in self.runs) else []
        for run in self.runs:
            with contextlib.suppress(*UNREADABLE):
                return run.truth(split).queries
        return []

    def truth(self, split: str) -> Annotations:
        return with_absent(self.runs[0].truth(split), self.absent, own_videos=True)

    def seeds(self, split: str) -> list[ScoredFile]:
        return [run.scored(split, self.rules, self.absent) for run in self.runs]


def _read_whole(run: Run) -> list[object]:
    """Reads all that the tables need, so that a damaged run fails here and alone."""
    group = Group("", [run], run.settings.scoring.rules)
    parts: list[object] = [run.identity(), feature_name(group.features), group.notes, group.lambda_splits]
    parts += group.computed_with
    for split in group.splits:
        parts += [group.discount(split), group.baselines(split), group.scores(split, "n")[0]]
        if split in run.kept_splits:
            parts.append(group.seeds(split))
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
        found = list(_run_folders(path, SEARCH_DEPTH)) if path.is_dir() else []
        if not found and (written := sorted(map(str, path.glob("predictions/*.jsonl")))):
            raise CaemError(
                f"{path} is no run, but it holds predictions. Give those of the labelled splits among "
                f"{', '.join(written)}, with the run's truth/ as --annotations."
            )
        if not found:
            raise CaemError(
                f"There is no run in {path}. Give folders that `train` or `sweep` wrote, or files of predictions."
            )
        folders |= {folder.path: folder for folder in found}
    warnings = [
        f"{folder.path} has not finished, and is left out." for folder in folders.values() if not folder.finished
    ]
    readable = []
    for folder in (folder for folder in folders.values() if folder.finished):
        try:
            run = Run(folder)
            _read_whole(run)
        except UNREADABLE as error:
            reason = error if isinstance(error, CaemError | OSError) else f"It is damaged ({error!r})."
            warnings.append(f"{folder.path} cannot be read, and is left out. {reason}")
            continue
        readable.append(run)
        if change := source_code.describe_change(run.code, run.settings):
            warnings.append(f"{folder.path} {change}")
    by_settings: dict[str, dict[int, Run]] = {}
    for run in readable:
        # Runs of two versions may be seeds of one method, but not runs of one version with two networks.
        if len({other.code["fingerprint"] for other in readable if other.code["version"] == run.code["version"]}) > 1:
            run.fingerprints["network"] = run.code["fingerprint"]
        first = by_settings.setdefault(files.digest(run.identity()), {}).setdefault(run.settings.seed, run)
        if first is not run:
            warnings.append(f"{run.folder.path} repeats {first.folder.path}, seed and all, and is left out.")
    if not by_settings:
        raise CaemError(
            f"No run in {', '.join(map(str, paths))} has finished and can be read. Run its train command again. "
            + warnings[-1]
        )
    members = [[runs[seed] for seed in sorted(runs)] for runs in by_settings.values()]
    firsts = [runs[0] for runs in members]
    # The rows of one benchmark share the rules of its first, so that they compare.
    rules = {run.settings.data.benchmark_name: run.settings.scoring.rules for run in reversed(firsts)}
    groups = [Group(_label(runs[0], firsts), runs, rules[runs[0].settings.data.benchmark_name]) for runs in members]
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
    own = run.identity()
    off = parts_off(run.settings)
    rivals = [other.identity() for other in all_runs if other.settings.name == run.settings.name]
    parts = [run.settings.name, *(["no " + " / ".join(off).replace("L_cl / L_mlm", "SCL")] if off else [])]
    fingerprints = run.fingerprints
    # Fingerprints follow from the keys wherever a key differs, so they are named only where nothing else is.
    for keys in ([key for key in own if key not in fingerprints], list(fingerprints)):
        for key in keys:
            values = [other.get(key) for other in rivals if key not in _SWITCHES or other.get(key)]
            value = own[key]
            if 2 * values.count(value) <= len(values) and (key not in _SWITCHES or value):
                parts.append(f"{key} {str(value)[:6]}" if key in fingerprints else f"{key}={value}")
        rivals = [other for other in rivals if all(other.get(key) == own[key] for key in keys)]
    return ", ".join(parts)
