"""Scores the chosen weights on every split, and writes what a finished run holds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from caem_jax import files, metrics
from caem_jax.backbones.backbone import Backbone
from caem_jax.backbones.build import Params
from caem_jax.config.settings import Settings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.data.corpus import Corpus
from caem_jax.devices import describe_precision
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation import zero_shot
from caem_jax.evaluation.answers import Answers, Ranked, score_answers, with_saliency
from caem_jax.evaluation.audit import blind_windows, score_window
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.shifts import NO_SHIFT, Answerer, Shift, across_videos, put_to_other_videos
from caem_jax.inference.ranking import window_weights
from caem_jax.readers.annotations import Query
from caem_jax.storage import outputs, run_folder

LAMBDA_GRID = tuple(round(0.2 * step, 1) for step in range(11))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A system's answers on some splits, and the `metrics` that are stored of them."""

    metrics: dict[str, Any]
    answers: dict[str, Answers]  # to each split's queries, and then to its absent ones
    corpus: Corpus

    @property
    def ranked(self) -> dict[str, Ranked]:
        """Of the queries that are not absent."""
        splits = self.corpus.splits
        return {split: own.in_own_video(splits[split])[: len(splits[split])] for split, own in self.answers.items()}

    def prediction_lines(self) -> dict[str, list[dict[str, Any]]]:
        return {split: own.lines(self.corpus.asked(split)) for split, own in self.answers.items()}

    def write_submission(self, folder: run_folder.RunFolder) -> None:
        """The files that the benchmark's test server takes, if it has one."""
        corpus = self.corpus
        pattern = corpus.settings.benchmark.submission
        for split in {"val", "test"}.intersection(self.answers).difference(corpus.carved) if pattern else ():
            queries = corpus.splits[split]
            answers = (
                self.answers[split]._replace(presence=None).only(np.arange(len(corpus.asked(split))) < len(queries))
            )
            files.write_json_lines(folder.submission / pattern.format(split=split), answers.lines(queries))

    def write_predictions(self, folder: run_folder.RunFolder) -> None:
        for split, lines in self.prediction_lines().items():
            files.write_json_lines(folder.predictions(split), lines)

    def write(self, output: files.Path) -> None:
        """As an evaluation's folder, in which no predictions of an earlier one stay."""
        folder = run_folder.RunFolder(output)
        older = outputs.evaluation_files(output) if outputs.evaluation([]).wrote(output) else []
        self.write_predictions(folder)
        files.write_json(folder.metrics_file, self.metrics)
        for path in older:
            if path.stem not in self.ranked:
                path.unlink()


def evaluate_splits(
    evaluator: Evaluator,
    params: Params,
    corpus: Corpus,
    splits: list[str],
    lambdas: bool = False,
    shift: Shift = NO_SHIFT,
) -> Evaluation:
    """Scores for labelled splits and moments for all. With `lambdas`, scores over the grid of λ too."""
    settings = evaluator.settings
    weight = settings.ranking.weight
    has_two_branches = settings.model.has_two_branches
    grid = LAMBDA_GRID if lambdas and has_two_branches else ()
    answers = {}
    curves = {}

    def answer(queries: Sequence[Query]) -> Answers:
        return evaluator.answer(params, queries, [weight])[0]

    for split in splits:
        queries = corpus.splits[split]
        if shift.corpus:
            # As `Grounder.ground_across` weighs videos, but against a sure one, so that they can come one by one.
            answers[split] = across_videos(answer, queries, lambda presence: window_weights(np.r_[presence, 1])[:-1])
            continue
        asked = corpus.asked(split)
        answers[split], *others = evaluator.answer(params, asked, [weight, *grid], with_saliency=corpus.has_highlights)
        if queries[0].windows:
            found = (Answers(other.ranked[: len(queries)]) for other in others)
            curve = (metrics.summarise(score_answers(own, queries, evaluator.rules)) for own in found)
            curves[split] = dict(zip(map(str, grid), curve, strict=True))
    results = _scored(settings, corpus, answers, answer, shift)
    summary = results.metrics
    summary |= {
        "lambda": weight if has_two_branches else None,
        "has_presence": _has_learnt_presence(evaluator.model.backbone),
        "precision": describe_precision(evaluator.model.dtype, evaluator.model.backbone.precision),
    }
    if not summary["has_presence"]:
        _doubt_rejection(summary, "This model has not learnt presence")
    beside = [] if shift.corpus else list(summary["splits"])
    if baseline := beside and zero_shot.zero_shot_baseline(settings, corpus, evaluator.text, beside):
        summary["zero_shot"] = baseline
    if grid:
        summary["by_lambda"] = curves
    return results


def _doubt_rejection(summary: dict[str, Any], reason: str) -> None:
    if any("rejection" in scores for scores in summary["splits"].values()):
        summary["notes"].append(f"{reason}, so its rejection means little. Read the AUROC.")


def _has_learnt_presence(backbone: Backbone) -> bool:
    """A user's backbone that defines its own presence is taken at its word."""
    return bool(backbone.loss_weights.get("presence", type(backbone).presence is not Backbone.presence))


def evaluate_zero_shot(settings: Settings, corpus: Corpus, splits: list[str], shift: Shift = NO_SHIFT) -> Evaluation:
    directions = zero_shot.directions_of(settings, corpus)
    zero_shot.warn_of_different_spaces(settings, corpus, directions)
    corpus = shift.applied(corpus)
    answer = functools.partial(zero_shot.answer_zero_shot, settings, corpus, directions)
    if shift.corpus:
        answers = {split: across_videos(answer, corpus.splits[split]) for split in splits}
    else:
        answers = {split: answer(corpus.asked(split), with_saliency=corpus.has_highlights) for split in splits}
    results = _scored(settings, corpus, answers, answer, shift)
    results.metrics.update({"name": "zero-shot", "lambda": None, "has_presence": True} | shift.record())
    if not zero_shot.has_level(settings, directions):
        _doubt_rejection(results.metrics, "No level of a match is known for this encoder")
    return results


def chosen_splits(corpus: Corpus, asked: Sequence[str], shift: Shift = NO_SHIFT) -> list[str]:
    """The asked splits, or else every test split, and val too if none of them has labels."""
    known = corpus.splits
    tests = corpus.tests
    if "test" not in known and len(lone := [split for split in tests if split.startswith("test")]) == 1:
        asked = [lone[0] if split == "test" else split for split in asked]
    for split in asked:
        if split not in known:
            raise CaemError(f"This data has no split {split!r}. Choose among {', '.join(known)}.")
        if shift.changes_videos and split == "train":
            raise CaemError(
                f"{argument('shift')} and {argument('among')} leave train as it is, for the blind baselines. Choose "
                "another split."
            )
    if "val" in known and not any(known[split][0].windows for split in tests):
        tests = ["val", *tests]
    return list(asked) or tests or [list(known)[-1]]


def _with_intervals(scores: metrics.PerQuery, queries: Sequence[Query]) -> dict[str, tuple[float, list[float]]]:
    intervals = metrics.bootstrap(scores, [query.video for query in queries])
    return {name: (float(np.nanmean(values)), intervals[name]) for name, values in scores.items()}


def _presence_score(own: Answers, queries: Sequence[Query], answer: Answerer) -> dict[str, tuple[float, list[float]]]:
    """How well `presence` tells a query's own video from another of the split."""
    if (
        own.presence is None
        or not (moved := put_to_other_videos(queries))
        or (absent := answer(moved).presence) is None
    ):
        return {}
    parts = metrics.auroc(np.r_[own.presence, absent], np.repeat([True, False], len(queries)))
    return _with_intervals({metrics.PRESENCE: parts}, [*queries, *queries])


def _scored(
    settings: Settings, corpus: Corpus, answers: dict[str, Answers], answer: Answerer, shift: Shift
) -> Evaluation:
    rules = settings.scoring.rules._replace(corpus=shift.corpus)
    benchmark = settings.data.benchmark
    if corpus.has_highlights and not shift.corpus:
        answers = {split: with_saliency(own, corpus.asked(split)) for split, own in answers.items()}
    results = Evaluation({}, answers, corpus)
    labelled = {split: corpus.splits[split] for split in answers if corpus.splits[split][0].windows}
    scores = {}
    intervals = {}
    for split, queries in labelled.items():
        asked = corpus.asked(split)
        found = _with_intervals(score_answers(answers[split], asked, rules), asked)
        if metrics.PRESENCE not in found and shift.among == 1:  # Another video's reel may hold the query's own video.
            found |= _presence_score(answers[split], queries, answer)
        own = benchmark.metrics(results.ranked[split][:, : max(metrics.RANKS)], queries)
        scores[split] = {"n": len(queries)} | {name: value for name, (value, _) in found.items()}
        scores[split] |= {name: float(value) for name, value in own.items()}
        intervals[split] = {name: interval for name, (_, interval) in found.items()}
    train = [] if shift.corpus else corpus.splits.get("train")
    results.metrics.update(
        format_version=run_folder.FORMAT_VERSION,
        name=settings.name,
        benchmark=settings.data.benchmark_name,
        seed=settings.seed,
        splits=scores,
        intervals=intervals,
        discount_ratio=discount_ratios(scores, benchmark.shifts),
        made_up=benchmark.is_made_up,
        baselines=blind_baselines(train, labelled, rules) if train and train[0].windows else {},
        features=corpus.describe_features(),
        conventions=rules.conventions(),
        rules={"ious": list(rules.ious), "ranks": list(rules.ranks), "inclusive": rules.inclusive},
        notes=corpus.caveats()
        + shift.notes()
        + [outputs.UNSCORED_SPLIT.format(split) for split in answers if split not in scores],
    )
    return results


def blind_baselines(train: Sequence[Query], tests: dict[str, list[Query]], rules: metrics.Rules) -> dict[str, Any]:
    """What bias alone earns."""
    return {
        name: {
            "window": window,
            "splits": {split: metrics.summarise(score_window(window, own, rules)) for split, own in tests.items()},
        }
        for name, window in blind_windows(train).items()
    }


def discount_ratios(
    scores: dict[str, dict[str, float]], shifts: Sequence[tuple[str, str]] = USUAL_SHIFTS
) -> dict[str, dict[str, float | None]]:
    """(IID - OOD) / IID of every metric, for each shifted split."""
    return {
        other: {
            name: metrics.discount_ratio(value, scores[other][name])
            for name, value in scores[plain].items()
            if name != "n" and name in scores[other]
        }
        for other, plain in shifts
        if other in scores and plain in scores
    }
