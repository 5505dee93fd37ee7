"""Gathers a report's rows from run folders and files of predictions, under the names and in the order asked for."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from caem_jax import files, metrics
from caem_jax.config.loading import bundled_configs, read_settings
from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.data.splits import split_files, split_named
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation.audit import blind_windows
from caem_jax.evaluation.report.methods import Method, SplitResult
from caem_jax.evaluation.report.runs import UNREADABLE, FinishedRun, label_among, load_runs
from caem_jax.evaluation.scored_file import FileFormats, ScoredFile, score_predictions, with_absent
from caem_jax.evaluation.scoring import only_split, training_queries
from caem_jax.readers.annotations import Annotations, Query
from caem_jax.readers.documents import per_video_files
from caem_jax.readers.fields import VideoIds
from caem_jax.storage.run_folder import RunFolder


class Scoring(NamedTuple):
    """What the user said of how to read and score."""

    rules: Mapping[str, Any]  # changes to those of the runs or the benchmark
    absent: tuple[Query, ...]
    annotations: Sequence[files.Path]
    train: files.PathLike | None
    formats: FileFormats


def _runs_on(split: str, runs: Sequence[FinishedRun], rules: metrics.Rules, absent: tuple[Query, ...]) -> SplitResult:
    """What the runs did not score by these rules is scored afresh."""
    first = runs[0]
    own = first.settings.scoring.rules
    is_as_stored = not absent and own._replace(ious=rules.ious, ranks=rules.ranks) == rules
    stored = [run.metrics.splits[split] for run in runs if split in run.metrics.splits]
    result = SplitResult(stored)
    if all(split in run.kept_splits for run in runs):
        truth = with_absent(first.truth(split), absent, own_videos=True)
        windows = {name: each.window for name, each in first.metrics.baselines.items()}
        result = SplitResult.of(truth, [run.scored(split, rules, absent) for run in runs], windows, rules)
        pairs = zip(stored, result.scores, strict=True)
        result = result._replace(scores=[new | old if is_as_stored else old | new for old, new in pairs])
    if not is_as_stored:
        return result
    ratios = [run.metrics.discount_ratio.get(split, {}) for run in runs]
    return result._replace(zero_shot=first.metrics.zero_shot.get(split), discount_ratios=ratios)


def _method_of_runs(label: str, runs: Sequence[FinishedRun], rules: metrics.Rules, absent: tuple[Query, ...]) -> Method:
    first = runs[0]
    splits = {split: _runs_on(split, runs, rules, absent) for split in first.metrics.shown_splits}
    train = next(filter(None, (run.train() for run in runs)), [])
    notes = list(dict.fromkeys(note for run in runs for note in run.metrics.notes))
    if (kept := first.settings.scoring.rules.depth) < rules.depth:
        notes.append(f"A run keeps {kept} spans for each query. For higher ranks, use `caem evaluate --ranks`.")
    benchmark = first.settings.data.benchmark_name
    paths = [run.folder.path for run in runs]
    return Method(label, benchmark, rules, splits, train, notes, first.metrics.made_up, paths, runs)


def _methods_of_runs(folders: Sequence[files.Path], scoring: Scoring) -> tuple[list[Method], list[str]]:
    groups, warnings = load_runs(folders)
    if scoring.rules.get("corpus"):
        raise CaemError(
            f"A run's predictions stay within each query's video. For {argument('corpus', True)}, report the files "
            f"that `caem evaluate --corpus --output=FOLDER` writes, with the run's truth/ as {argument('annotations')}."
        )
    firsts = [runs[0] for runs in groups]
    # The rows of one benchmark share the rules of its first, so that they compare.
    rules: dict[str, metrics.Rules] = {}
    methods = []
    for runs in groups:
        settings = runs[0].settings
        shared = rules.setdefault(settings.data.benchmark_name, settings.scoring.rules.changed(**scoring.rules))
        methods.append(_method_of_runs(label_among(runs[0], firsts), runs, shared, scoring.absent))
    return methods, warnings


def _read_splits(paths: Sequence[files.Path], formats: FileFormats) -> dict[str, Annotations]:
    """Annotations by split, from folders of split files, from files with a split column, or by the files' names."""
    found: list[tuple[str, Annotations]] = []
    for path in paths:
        if path.is_dir() and not per_video_files(path):
            found += [(split, formats.annotations(file)) for split, file in split_files(path).items()]
            continue
        whole = formats.annotations(path)
        column = sorted({query.split for query in whole.queries if query.split})
        if names := dict.fromkeys(split_named(name) or name for name in column):
            found += [(name, only_split(whole, name)) for name in names]
        else:
            found.append((split_named(path.stem) or path.stem, whole))
    splits: dict[str, Annotations] = {}
    for split, annotations in found:
        first = splits.setdefault(split, annotations)
        if first is not annotations:
            raise CaemError(f"{first.path} and {annotations.path} are both the split {split}. Give one of them.")
    return splits


class Truth:
    """What files of predictions are scored against: the annotations that were given, or else those that runs kept."""

    def __init__(self, trained: Sequence[Method], scoring: Scoring) -> None:
        benchmarks = list(dict.fromkeys(method.benchmark for method in trained))
        if len(benchmarks) > 1:
            raise CaemError(
                f"The runs are on {' and '.join(benchmarks)}. Report files of predictions beside those of one."
            )
        if scoring.annotations:
            splits = _read_splits(scoring.annotations, scoring.formats)
        elif trained:
            splits = {split: trained[0].runs[0].truth(split) for split in trained[0].runs[0].kept_splits}
        else:
            raise CaemError(
                f"Files of predictions need their true moments. Give {argument('annotations')}, or a run on the same "
                "data."
            )
        train = splits.pop("train", None)
        labelled = {name: own for name, own in splits.items() if own.queries[0].windows}
        if not labelled:
            raise CaemError(
                f"The annotations hold no labelled split but train. Give a test split as {argument('annotations')}."
            )
        self.splits = {name: with_absent(own, scoring.absent, own_videos=True) for name, own in labelled.items()}
        train = scoring.formats.annotations(scoring.train) if scoring.train else train
        kept_by_runs = [] if scoring.annotations else trained[0].train
        self.train = training_queries(train) if train else kept_by_runs
        run = trained[0].runs[0] if trained else None
        self.benchmark, rules, self.is_made_up = _benchmark_of(run) if run else _benchmark_in(scoring.annotations[0])
        self.rules = rules.changed(**scoring.rules)
        self._formats = scoring.formats
        self._windows = blind_windows(self.train) if self.train and not self.rules.corpus else {}

    def method(self, label: str, paths: Sequence[files.Path]) -> Method:
        """A method that is known only by its predictions. Files on the same split are its seeds."""
        scored = [self._score(path) for path in paths]
        shown = [split for split in self.splits if split != "val" and any(split in file for file in scored)]
        splits = {}
        notes = []
        for split in shown or ["val"]:
            truth = self.splits[split]
            seeds = [file[split] for file in scored if split in file]
            splits[split] = SplitResult.of(truth, seeds, self._windows, self.rules)
            if missing := max(seed.account.missing for seed in seeds):
                notes.append(f"{label} has no answer for {missing:,} queries of {split}, which count as misses.")
            notes += [f"{label}: {note}" for seed in seeds for note in seed.account.notes]
            notes += truth.notes
        return Method(label, self.benchmark, self.rules, splits, self.train, notes, self.is_made_up, paths)

    def _score(self, path: files.Path) -> dict[str, ScoredFile]:
        """The file's scores on each split of which it predicts half or more, or else on the one that it fits best."""
        file = self._formats.predictions(path, next(iter(self.splits.values())), self.rules.corpus)
        videos = {prediction.video for prediction in file.predictions if prediction.video}
        scored = {}
        shares = {}
        errors = []
        for split, annotations in self.splits.items():
            try:
                scored[split] = score_predictions(annotations, file, path, self.rules)
                shares[split] = (len(file.predictions) - scored[split].account.unused) / len(annotations.queries)
            except CaemError as error:
                ids = VideoIds({query.video for query in annotations.queries}, annotations.path)
                errors.append((sum(ids.find(video) is not None for video in videos), error))
        known, likeliest = max(errors, key=lambda each: each[0], default=(0, CaemError()))
        if not scored or (max(shares.values()) < 0.5 and known > len(videos) / 2):
            raise likeliest
        kept = {split: scored[split] for split in scored if shares[split] >= min(0.5, max(shares.values()))}
        total = len(file.predictions)
        if (unused := total - sum(total - own.account.unused for own in kept.values())) > 0:
            for own in kept.values():
                own.account.notes.append(
                    f"{unused:,} of the {total:,} predictions in {path.name} are for other queries, and go unused."
                )
        return kept


def _benchmark_of(run: FinishedRun) -> tuple[str, metrics.Rules, bool]:
    """Its name, its rules and whether it is made up."""
    return run.settings.data.benchmark_name, run.settings.scoring.rules, run.metrics.made_up


def _benchmark_in(annotations: files.Path) -> tuple[str, metrics.Rules, bool]:
    """That of the run whose truth they are, or else the one that their folder is named after."""
    folder = annotations if annotations.is_dir() else annotations.parent
    with contextlib.suppress(*UNREADABLE):
        if (run := RunFolder(folder.parent)).truth("val").parent == folder:
            return _benchmark_of(FinishedRun(run))
    titles = {benchmark.title.lower(): name for name, benchmark in BENCHMARKS.items()}
    name = titles.get(folder.name.lower().replace("_", "-"), folder.name)  # as in ActivityNet-CD's own repository
    config = bundled_configs().get(name)
    return name, read_settings(str(config)).scoring.rules if config else metrics.USUAL, False


def _is_file(path: files.Path) -> bool:
    return path.exists() and not path.is_dir()


def load_methods(
    named: Mapping[str, Sequence[files.Path]], others: Sequence[files.Path], scoring: Scoring
) -> tuple[list[Method], list[str]]:
    """The named rows in their order, then the other runs, then the other files; and warnings about them."""
    paths = list(dict.fromkeys([*(path for row in named.values() for path in row), *others]))
    folders = [path for path in paths if not _is_file(path)]
    trained, warnings = _methods_of_runs(folders, scoring) if folders else ([], [])
    truth = functools.cache(lambda: Truth(trained, scoring))
    rows: list[Method] = []
    for name, row in named.items():
        if row and all(map(_is_file, row)):
            rows.append(truth().method(name, row))
            continue
        own = [method for method in trained if any(map(method.holds, row))]
        if any(map(_is_file, row)) or not own or len(own) > len({method.benchmark for method in own}):
            raise CaemError(
                f"The row {name!r} holds {len(own) + sum(map(_is_file, row))} methods. "
                "Give it the finished runs of one method, or the files of one."
            )
        for method in own:
            if method in rows:
                raise CaemError(
                    f"The rows {method.label!r} and {name!r} hold seeds of one method. Join them in one row."
                )
            method.label = name
        rows += own
    for method in rows:
        method.is_named = True
    rows += [method for method in trained if method not in rows]
    unnamed = [path for path in paths if _is_file(path) and not any(row.holds(path) for row in rows)]
    stems = [path.stem for path in unnamed]
    for path in unnamed:
        label = path.stem if stems.count(path.stem) == 1 else f"{path.parent.name}/{path.name}"
        rows.append(truth().method(label, [path]))
    labels = list(dict.fromkeys(method.label for method in rows))  # A named row may stand in several benchmarks.
    for method in rows:
        method.style = labels.index(method.label)
    return rows, warnings
