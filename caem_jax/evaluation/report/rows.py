"""Gathers a report's rows from run folders and files of predictions, under the names and in the order asked for."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from caem_jax import files, metrics
from caem_jax.config.loading import bundled_configs, read_settings
from caem_jax.data.splits import split_files, split_named
from caem_jax.errors import CaemError
from caem_jax.evaluation.audit import blind_label, blind_scores
from caem_jax.evaluation.report.runs import UNREADABLE, Group, Method, Run, load_groups
from caem_jax.evaluation.report.tables import Estimate
from caem_jax.evaluation.scored_file import ScoredFile, read_for, score_predictions, with_absent
from caem_jax.evaluation.scoring import only_split, training_queries
from caem_jax.readers.annotations import Annotations, Query
from caem_jax.readers.documents import per_video_files
from caem_jax.readers.fields import VideoIds
from caem_jax.storage.run_folder import RunFolder


def read_splits(paths: Sequence[files.Path], read: Callable[[files.Path], Annotations]) -> dict[str, Annotations]:
    """Annotations by split, from folders of split files, from files with a split column, or by the files' names."""
    found: list[tuple[str, Annotations]] = []
    for path in paths:
        if path.is_dir() and not per_video_files(path):
            found += [(split, read(file)) for split, file in split_files(path).items()]
            continue
        whole = read(path)
        if names := dict.fromkeys(
            split_named(name) or name for name in sorted({q.split for q in whole.queries}) if name
        ):
            found += [(name, only_split(whole, name)) for name in names]
        else:
            found.append((split_named(path.stem) or path.stem, whole))
    splits: dict[str, Annotations] = {}
    for split, annotations in found:
        first = splits.setdefault(split, annotations)
        if first is not annotations:
            raise CaemError(f"{first.path} and {annotations.path} are both the split {split}. Give one of them.")
    return splits


@dataclasses.dataclass
class Truth:
    """What files of predictions are scored against."""

    benchmark: str
    splits: Mapping[str, Annotations]
    train: list[Query]
    rules: metrics.Rules
    is_made_up: bool = False

    def __post_init__(self) -> None:
        self.baselines = functools.cache(self._baselines)

    def _baselines(self, split: str) -> dict[str, dict[str, float]]:
        queries = self.splits[split].queries
        is_placed = self.train and all(query.duration > 0 for query in queries)
        blind = blind_scores(self.train, queries, self.rules) if is_placed and not self.rules.corpus else {}
        return {
            blind_label(name, window): metrics.summarise(scores) for name, (window, scores) in blind.items() if window
        }

    def score(self, path: files.Path, reading: Mapping[str, str]) -> dict[str, ScoredFile]:
        """The file's scores on each split of which it predicts half or more, or else on the one that it fits best."""
        file = read_for(next(iter(self.splits.values())), path, corpus=self.rules.corpus, **reading)
        videos = {prediction.video for prediction in file.predictions if prediction.video}
        scored = {}
        shares = {}
        errors = []
        for split, annotations in self.splits.items():
            try:
                scored[split] = score_predictions(annotations, file, path, self.rules)
                shares[split] = (len(file.predictions) - scored[split].account["unused"]) / len(annotations.queries)
            except CaemError as error:
                ids = VideoIds({query.video for query in annotations.queries}, annotations.path)
                errors.append((sum(ids.find(video) is not None for video in videos), error))
        known, likeliest = max(errors, key=lambda each: each[0], default=(0, CaemError()))
        if not scored or (max(shares.values()) < 0.5 and known > len(videos) / 2):
            raise likeliest
        kept = {split: scored[split] for split in scored if shares[split] >= min(0.5, max(shares.values()))}
        total = len(file.predictions)
        if (unused := total - sum(total - own.account["unused"] for own in kept.values())) > 0:
            for own in kept.values():
                own.account["notes"].append(
                    f"{unused:,} of the {total:,} predictions in {path.name} are for other queries, and go unused."
                )
        return kept


class FileMethod(Method):
    """A method that is known only by its predictions. Files on the same split are its seeds."""

    def __init__(self, label: str, truth: Truth, paths: Sequence[files.Path], reading: Mapping[str, str]) -> None:
        self.label = label
        self.paths = paths
        self.rules = truth.rules
        self._truth = truth
        self._seeds: dict[str, list[ScoredFile]] = {}
        for path in paths:
            for split, scored in truth.score(path, reading).items():
                self._seeds.setdefault(split, []).append(scored)

    @property
    def benchmark(self) -> str:
        return self._truth.benchmark

    @property
    def is_made_up(self) -> bool:
        return self._truth.is_made_up

    @property
    def splits(self) -> list[str]:
        return [split for split in self._truth.splits if split in self._seeds and split != "val"] or ["val"]

    @property
    def notes(self) -> list[str]:
        notes = []
        for split in self.splits:
            if missing := max(seed.account["missing"] for seed in self._seeds[split]):
                notes.append(f"{self.label} has no answer for {missing:,} queries of {split}, which count as misses.")
            notes += [f"{self.label}: {note}" for seed in self._seeds[split] for note in seed.account["notes"]]
            notes += self._truth.splits[split].notes
        return notes

    def scores(self, split: str, metric: str) -> list[float]:
        summaries = [metrics.summarise(seed.scores) for seed in self._seeds[split]]
        return [summary[metric] for summary in summaries] if all(metric in each for each in summaries) else []

    def metric_names(self, split: str) -> list[str]:
        return list(self._seeds[split][0].scores)

    def discount(self, split: str) -> Estimate | None:
        return self.usual_discount(split)

    def baselines(self, split: str) -> dict[str, dict[str, float]]:
        return self._truth.baselines(split)

    def queries(self, split: str) -> list[Query]:
        return self._truth.train if split == "train" else self._truth.splits[split].queries

    def truth(self, split: str) -> Annotations:
        return self._truth.splits[split]

    def seeds(self, split: str) -> list[ScoredFile]:
        return self._seeds[split]


def is_file(path: files.Path) -> bool:
    return path.exists() and not path.is_dir()


def holds(method: Method, path: files.Path) -> bool:
    if isinstance(method, FileMethod):
        return path in method.paths
    return isinstance(method, Group) and any(run.folder.path.is_relative_to(path) for run in method.runs)


def load_truth(
    groups: Sequence[Group],
    annotations: Sequence[files.Path],
    train: files.Path | None,
    read: Callable[[files.Path], Annotations],
    asked: Mapping[str, Any],
    absent: Sequence[Query],
) -> Truth:
    """The annotations that were given, or else those that the runs kept. `asked` changes their rules."""
    benchmarks = list(dict.fromkeys(group.benchmark for group in groups))
    if len(benchmarks) > 1:
        raise CaemError(f"The runs are on {' and '.join(benchmarks)}. Report files of predictions beside those of one.")
    if annotations:
        splits = read_splits(annotations, read)
        own_train = splits.pop("train", None)
        prior = training_queries(own_train) if own_train and not train else []
    elif groups:
        run = groups[0].runs[0]
        splits = {split: run.truth(split) for split in run.kept_splits}
        prior = groups[0].queries("train")
    else:
        raise CaemError("Files of predictions need their true moments. Give --annotations, or a run on the same data.")
    splits = {name: with_absent(own, absent, own_videos=True) for name, own in splits.items() if own.queries[0].windows}
    if not splits:
        raise CaemError("The annotations hold no labelled split but train. Give a test split as --annotations.")
    if train:
        prior = training_queries(read(train))
    if groups:
        return Truth(benchmarks[0], splits, prior, groups[0].rules, groups[0].is_made_up)
    benchmark, rules, is_made_up = _benchmark_in(annotations[0] if annotations[0].is_dir() else annotations[0].parent)
    return Truth(benchmark, splits, prior, rules.changed(**asked), is_made_up)


def _benchmark_in(folder: files.Path) -> tuple[str, metrics.Rules, bool]:
    """Its name, its rules and whether it is made up: by the run whose truth the folder is, or else by its name."""
    with contextlib.suppress(*UNREADABLE):
        run = Run(RunFolder(folder.parent))
        if run.folder.truth("val").parent == folder:
            group = Group("", [run], run.settings.scoring.rules)
            return group.benchmark, group.rules, group.is_made_up
    config = bundled_configs().get(folder.name)
    return folder.name, read_settings(str(config)).scoring.rules if config else metrics.USUAL, False


def load_rows(
    named: Mapping[str, Sequence[files.Path]],
    others: Sequence[files.Path],
    truth_for: Callable[..., Truth],
    reading: Mapping[str, str],
    asked: Mapping[str, Any],
    absent: Sequence[Query],
) -> tuple[list[Method], list[str]]:
    """The named rows in their order, then the other runs, then the other files; and warnings about them.

    `asked` are the user's changes to the rules of scoring, which are otherwise those of the runs or the benchmark.
    """
    paths = list(dict.fromkeys([*(path for row in named.values() for path in row), *others]))
    folders = [path for path in paths if not is_file(path)]
    groups, warnings = load_groups(folders) if folders else ([], [])
    if groups and asked["corpus"]:
        raise CaemError(
            "A run's predictions stay within each query's video. For --corpus, report the files that "
            "`caem evaluate --corpus --output=FOLDER` writes, with the run's truth/ as --annotations."
        )
    for group in groups:
        group.rules = group.rules.changed(**asked)
        group.absent = tuple(absent)
    truth = truth_for(groups, asked=asked, absent=absent) if len(folders) < len(paths) else None
    rows: list[Method] = []
    for name, row in named.items():
        own = [group for group in groups if any(holds(group, path) for path in row)]
        if truth and row and all(map(is_file, row)):
            rows.append(FileMethod(name, truth, row, reading))
            continue
        if any(map(is_file, row)) or not own or len(own) > len({group.benchmark for group in own}):
            raise CaemError(
                f"The row {name!r} holds {len(own) + sum(map(is_file, row))} methods. "
                "Give it the finished runs of one method, or the files of one."
            )
        for group in own:
            if any(group is other for other in rows):
                raise CaemError(
                    f"The rows {group.label!r} and {name!r} hold seeds of one method. Join them in one row."
                )
            group.label = name
        rows += own
    for method in rows:
        method.is_named = True
    rows += [group for group in groups if not any(group is row for row in rows)]
    unnamed = [path for path in paths if is_file(path) and not any(holds(row, path) for row in rows)]
    stems = [path.stem for path in unnamed]
    for path in unnamed:
        assert truth
        label = path.stem if stems.count(path.stem) == 1 else f"{path.parent.name}/{path.name}"
        rows.append(FileMethod(label, truth, [path], reading))
    return rows, warnings
