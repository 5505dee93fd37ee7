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
from caem_jax.data.corpus import Corpus
from caem_jax.devices import describe_precision
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation import zero_shot
from caem_jax.evaluation.answers import Answers, score_answers, with_saliency
from caem_jax.evaluation.audit import blind_windows, score_window
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.run_metrics import Baseline, FeatureSet, Precision, RunMetrics, as_json
from caem_jax.evaluation.shifts import NO_SHIFT, Answerer, Shift, across_videos, put_to_other_videos
from caem_jax.inference.ranking import window_weights
from caem_jax.readers.annotations import Query
from caem_jax.storage import outputs, run_folder

LAMBDA_GRID = tuple(round(0.2 * step, 1) for step in range(11))


@dataclasses.dataclass
class Evaluation:
    """A system's answers on some splits, and the `metrics` that are stored of them."""

    metrics: RunMetrics
    answers: dict[str, Answers]  # to each split's queries, and then to its absent ones
    corpus: Corpus

    def prediction_lines(self) -> dict[str, list[dict[str, Any]]]:
        return {split: own.lines(self.corpus.asked(split)) for split, own in self.answers.items()}

    def write_submission(self, folder: run_folder.RunFolder) -> None:
        """The files that the benchmark's test server takes, if it has one."""
        pattern = self.corpus.settings.benchmark.submission
        for split in {"val", "test"}.intersection(self.answers).difference(self.corpus.carved) if pattern else ():
            lines = self.answers[split]._replace(presence=None).lines(self.corpus.asked(split))
            files.write_json_lines(
                folder.submission / pattern.format(split=split), lines[: len(self.corpus.splits[split])]
            )

    def write(self, folder: run_folder.RunFolder) -> None:
        """The predictions, and last of all the metrics."""
        for split, lines in self.prediction_lines().items():
            files.write_json_lines(folder.predictions(split), lines)
        files.write_json(folder.metrics_file, as_json(self.metrics))

    def replace_evaluation(self, output: files.Path) -> None:
        """No predictions of an earlier one stay."""
        older = outputs.evaluation_files(output) if outputs.evaluation([]).wrote(output) else []
        self.write(run_folder.RunFolder(output))
        for path in older:
            if path.stem not in self.answers:
                path.unlink()


def evaluate_splits(
    evaluator: Evaluator, params: Params, splits: list[str], lambdas: bool = False, shift: Shift = NO_SHIFT
) -> Evaluation:
    """Scores for labelled splits and moments for all. With `lambdas`, scores over the grid of λ too."""
    settings = evaluator.settings
    corpus = evaluator.corpus
    backbone = evaluator.model.backbone
    weight = settings.ranking.weight
    grid = LAMBDA_GRID if lambdas and settings.model.has_two_branches else ()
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
        if grid and queries[0].windows:
            found = (Answers(other.ranked[: len(queries)]) for other in others)
            curve = (metrics.summarise(score_answers(own, queries, evaluator.rules)) for own in found)
            curves[split] = dict(zip(grid, curve, strict=True))
    has_presence = _has_learnt_presence(backbone)
    results = _scored(
        settings, corpus, answers, answer, shift, "" if has_presence else "This model has not learnt presence"
    )
    beside = [] if shift.corpus else list(results.metrics.splits)
    results.metrics = results.metrics._replace(
        lambda_=weight if settings.model.has_two_branches else None,
        has_presence=has_presence,
        precision=Precision(**describe_precision(evaluator.model.dtype, backbone.precision)),
        zero_shot=zero_shot.zero_shot_baseline(settings, corpus, evaluator.text, beside) if beside else {},
        by_lambda=curves,
    )
    return results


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
    doubt = "" if zero_shot.has_level(settings, directions) else "No level of a match is known for this encoder"
    results = _scored(settings, corpus, answers, answer, shift, doubt)
    results.metrics = shift.recorded_in(results.metrics)._replace(name="zero-shot")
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
        if (shift.seconds or shift.among > 1) and split == "train":
            raise CaemError(
                f"{argument('shift')} and {argument('among')} leave train as it is, for the blind baselines. Choose "
                "another split."
            )
    if "val" in known and not any(known[split][0].windows for split in tests):
        tests = ["val", *tests]
    return list(asked) or tests or [list(known)[-1]]


def _presence_score(own: Answers, queries: Sequence[Query], answer: Answerer) -> metrics.Outcomes | None:
    """How well `presence` tells a query's own video from another of the split."""
    moved = put_to_other_videos(queries)
    if own.presence is None or not moved or (absent := answer(moved).presence) is None:
        return None
    parts = metrics.auroc(np.r_[own.presence, absent], np.repeat([True, False], len(queries)))
    return metrics.bootstrap([{metrics.PRESENCE: parts}], 2 * [query.video for query in queries])


def _scored(
    settings: Settings, corpus: Corpus, answers: dict[str, Answers], answer: Answerer, shift: Shift, doubt: str
) -> Evaluation:
    """`doubt` is any reason not to trust the level of the system's presence."""
    rules = settings.scoring.rules._replace(corpus=shift.corpus)
    benchmark = settings.data.benchmark
    if corpus.has_highlights and not shift.corpus:
        answers = {split: with_saliency(own, corpus.asked(split)) for split, own in answers.items()}
    labelled = {split: corpus.splits[split] for split in answers if corpus.splits[split][0].windows}
    scores: dict[str, metrics.Scores] = {}
    intervals = {}
    for split, queries in labelled.items():
        asked = corpus.asked(split)
        found = metrics.bootstrap([score_answers(answers[split], asked, rules)], [query.video for query in asked])
        scores[split] = {"n": len(queries)} | found.means
        intervals[split] = found.intervals
        # Another video's reel may hold the query's own video.
        needs_presence = metrics.PRESENCE not in found.means and shift.among == 1
        if needs_presence and (presence := _presence_score(answers[split], queries, answer)):
            scores[split] |= presence.means
            intervals[split] |= presence.intervals
        own = benchmark.metrics(answers[split].in_own_video(queries)[:, : max(metrics.RANKS)], queries)
        scores[split] |= {name: float(value) for name, value in own.items()}
    train = [] if shift.corpus else corpus.splits.get("train")
    windows = blind_windows(train) if train and train[0].windows else {}
    notes = corpus.caveats() + shift.notes()
    unscored = [split for split in answers if split not in scores]
    notes += [f"{split} has no labels, so it has no scores." for split in unscored]
    if doubt and any("rejection" in own for own in scores.values()):
        notes.append(f"{doubt}, so its rejection means little. Read the AUROC.")
    result = RunMetrics(
        format_version=run_folder.FORMAT_VERSION,
        name=settings.name,
        benchmark=settings.data.benchmark_name,
        seed=settings.seed,
        splits=scores,
        intervals=intervals,
        discount_ratio={
            other: _discount_ratios(scores[plain], scores[other])
            for other, plain in benchmark.shifts
            if other in scores and plain in scores
        },
        made_up=benchmark.is_made_up,
        baselines={name: blind_baseline(window, labelled, rules) for name, window in windows.items()},
        features=FeatureSet(**corpus.describe_features()),
        conventions=rules.conventions(),
        rules={"ious": rules.ious, "ranks": rules.ranks, "inclusive": rules.inclusive},
        notes=notes,
        lambda_=None,
        has_presence=True,
        unscored=unscored or None,
    )
    return Evaluation(result, answers, corpus)


def blind_baseline(window: tuple[float, float], tests: dict[str, list[Query]], rules: metrics.Rules) -> Baseline:
    """What bias alone earns."""
    return Baseline(
        window, {split: metrics.summarise(score_window(window, own, rules)) for split, own in tests.items()}
    )


def _discount_ratios(plain: metrics.Scores, shifted: metrics.Scores) -> dict[str, float | None]:
    return {
        name: metrics.discount_ratio(plain[name], shifted[name]) for name in plain if name != "n" and name in shifted
    }
