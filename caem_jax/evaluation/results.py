"""Scores the chosen weights on every split, and writes what a finished run holds."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from caem_jax import files, metrics
from caem_jax.config.settings import Settings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.data.corpus import Corpus
from caem_jax.devices import describe_precision
from caem_jax.errors import CaemError
from caem_jax.evaluation import zero_shot
from caem_jax.evaluation.audit import blind_windows, score_window
from caem_jax.evaluation.evaluator import Answers, Evaluator, Ranked, score_ranked
from caem_jax.evaluation.shifts import NO_SHIFT, Shift, elsewhere
from caem_jax.models.build import Params
from caem_jax.readers import predictions
from caem_jax.readers.annotations import Query
from caem_jax.storage import outputs, run_folder

LAMBDA_GRID = tuple(round(0.2 * step, 1) for step in range(11))


@dataclasses.dataclass(frozen=True)
class Results:
    metrics: dict[str, Any]
    answers: dict[str, Answers]
    corpus: Corpus

    @property
    def ranked(self) -> dict[str, Ranked]:
        return {split: answers.ranked for split, answers in self.answers.items()}

    def prediction_lines(self) -> dict[str, list[dict[str, Any]]]:
        return {
            split: predictions.prediction_lines(self.corpus.splits[split], *own) for split, own in self.answers.items()
        }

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
) -> Results:
    """Scores for labelled splits and moments for all. With `lambdas`, scores over the grid of λ too."""
    settings = evaluator.settings
    weight = settings.ranking.weight
    has_two_branches = settings.model.has_two_branches
    grid = LAMBDA_GRID if lambdas and has_two_branches else ()
    answers = {}
    curves = {}
    for split in splits:
        queries = corpus.splits[split]
        answers[split], *others = evaluator.answer(params, queries, [weight, *grid])
        if queries[0].windows:
            curve = (metrics.summarise(score_ranked(other.ranked, queries)) for other in others)
            curves[split] = dict(zip(map(str, grid), curve, strict=True))
    summary = _summary(settings, corpus, answers, lambda queries: evaluator.answer(params, queries, [weight])[0], shift)
    summary |= {
        "lambda": weight if has_two_branches else None,
        "precision": describe_precision(evaluator.model.dtype, evaluator.model.backbone.precision),
    }
    if baseline := zero_shot.zero_shot_baseline(settings, corpus, evaluator.text, list(summary["splits"])):
        summary["zero_shot"] = baseline
    return Results(summary | ({"by_lambda": curves} if grid else {}), answers, corpus)


def evaluate_zero_shot(settings: Settings, corpus: Corpus, splits: list[str], shift: Shift = NO_SHIFT) -> Results:
    directions = zero_shot.directions_of(settings, corpus)
    zero_shot.warn_of_different_spaces(settings, corpus, directions)
    corpus = shift.applied(corpus)
    answer = functools.partial(zero_shot.answer_zero_shot, settings, corpus, directions)
    answers = {split: answer(corpus.splits[split]) for split in splits}
    summary = _summary(settings, corpus, answers, answer, shift)
    return Results(summary | {"name": "zero-shot", "lambda": None} | shift.record(), answers, corpus)


def chosen_splits(corpus: Corpus, asked: Sequence[str], shift: Shift = NO_SHIFT) -> list[str]:
    """The asked splits, or else every test split."""
    known = corpus.splits
    tests = corpus.tests
    if "test" not in known and len(lone := [split for split in tests if split.startswith("test")]) == 1:
        asked = [lone[0] if split == "test" else split for split in asked]
    for split in asked:
        if split not in known:
            raise CaemError(f"This data has no split {split!r}. Choose among {', '.join(known)}.")
        if shift.changes_videos and split == "train":
            raise CaemError("--shift and --among leave train as it is, for the blind baselines. Choose another split.")
    return list(asked) or tests or [list(known)[-1]]


Answer = Callable[[Sequence[Query]], Answers]


def _presence_score(own: Answers, queries: Sequence[Query], answer: Answer) -> dict[str, float]:
    """How well `presence` tells a query's own video from another of the split."""
    if own.presence is None or not (moved := elsewhere(queries)) or (absent := answer(moved).presence) is None:
        return {}
    return {metrics.PRESENCE: metrics.auroc(own.presence, absent)}


def _summary(
    settings: Settings, corpus: Corpus, answers: dict[str, Answers], answer: Answer, shift: Shift
) -> dict[str, Any]:
    ranked = {split: own.ranked for split, own in answers.items()}
    benchmark = settings.data.benchmark
    train = corpus.splits.get("train")
    labelled = {split: corpus.splits[split] for split in ranked if corpus.splits[split][0].windows}
    shown = max(metrics.RANKS)
    scores = {
        split: metrics.summarise(score_ranked(ranked[split], queries))
        | {name: float(value) for name, value in benchmark.metrics(ranked[split][:, :shown], queries).items()}
        # Another video's reel may hold the query's own video.
        | (_presence_score(answers[split], queries, answer) if shift.among == 1 else {})
        for split, queries in labelled.items()
    }
    return {
        "format_version": run_folder.FORMAT_VERSION,
        "name": settings.name,
        "seed": settings.seed,
        "splits": scores,
        "discount_ratio": discount_ratios(scores, benchmark.shifts),
        "made_up": benchmark.is_made_up,
        "baselines": blind_baselines(train, labelled) if train and train[0].windows else {},
        "features": corpus.describe_features(),
        "conventions": metrics.conventions(),
        "notes": corpus.caveats()
        + shift.notes()
        + [f"{split} has no labels, so it has no scores." for split in ranked if split not in scores],
    }


def blind_baselines(train: Sequence[Query], tests: dict[str, list[Query]]) -> dict[str, Any]:
    """What bias alone earns."""
    return {
        name: {
            "window": window,
            "splits": {split: metrics.summarise(score_window(window, queries)) for split, queries in tests.items()},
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
