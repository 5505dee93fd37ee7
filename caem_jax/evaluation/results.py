"""Scores the chosen weights on every split, and writes what a finished run holds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files, metrics
from caem_jax.config.keys import RunSettings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.data.corpus import Corpus
from caem_jax.data.sources import benchmark_of
from caem_jax.errors import CaemError
from caem_jax.evaluation import examples, zero_shot
from caem_jax.evaluation.evaluator import Evaluator, Ranked, blind_baselines, score_ranked
from caem_jax.evaluation.shifted_corpus import shifted
from caem_jax.inference.ranking import Ranking
from caem_jax.models.build import Params
from caem_jax.models.evidence import LengthPrior
from caem_jax.precision import describe_precision
from caem_jax.readers import predictions
from caem_jax.storage import run_folder

LAMBDA_GRID = tuple(round(0.2 * step, 1) for step in range(11))


@dataclasses.dataclass(frozen=True)
class Results:
    metrics: dict[str, Any]
    ranked: dict[str, Ranked]


def evaluate_splits(
    evaluator: Evaluator, params: Params, corpus: Corpus, splits: list[str], lambdas: bool = False
) -> Results:
    """Scores for labelled splits and moments for all. With `lambdas`, scores over the grid of λ too."""
    config, has_two_branches = evaluator.config, evaluator.model.branches == 2
    weight, grid = Ranking.of(config).weight, LAMBDA_GRID if lambdas and has_two_branches else ()
    ranked, curves = {}, {}
    for split in splits:
        queries = corpus.splits[split]
        ranked[split], *others = evaluator.rank(params, queries, [weight, *grid])
        if queries[0].windows:
            curve = (metrics.summarise(score_ranked(top, queries)) for top in others)
            curves[split] = dict(zip(map(str, grid), curve, strict=True))
    summary = _summary(config, corpus, ranked)
    summary |= {
        "lambda": weight if has_two_branches else None,
        "precision": describe_precision(evaluator.model.dtype, evaluator.model.backbone.precision),
    }
    if baseline := zero_shot.zero_shot_baseline(corpus, evaluator.vocabulary, list(summary["splits"])):
        summary["zero_shot"] = baseline
    return Results(summary | ({"by_lambda": curves} if grid else {}), ranked)


def evaluate_zero_shot(corpus: Corpus, splits: list[str], shift: float = 0.0) -> tuple[Corpus, Results]:
    """The corpus with `shift` seconds of noise in front of each video, and the results on it."""
    directions = zero_shot.directions_of(corpus)
    zero_shot.warn_of_different_spaces(corpus, directions)
    corpus = shifted(corpus, shift) if shift else corpus
    ranked = {split: zero_shot.rank_zero_shot(corpus, directions, corpus.splits[split]) for split in splits}
    summary = _summary(corpus.config, corpus, ranked)
    summary |= {"name": "zero-shot", "lambda": None, "shift": shift}
    seconds = LengthPrior.of(corpus.config).moment_seconds
    summary["notes"] += [
        f"Zero-shot assumes moments of about {seconds:g} s (model.moment_seconds).",
        *shift_notes(shift),
    ]
    return corpus, Results(summary, ranked)


def shift_notes(shift: float) -> list[str]:
    return [f"Each video has {shift:g} s of noise in front, as in DCM's test."] if shift else []


def chosen_splits(corpus: Corpus, asked: Sequence[str], shift: float = 0.0) -> list[str]:
    """The asked splits, or else every test split."""
    known, tests = corpus.splits, corpus.tests
    if "test" not in known and len(lone := [split for split in tests if split.startswith("test")]) == 1:
        asked = [lone[0] if split == "test" else split for split in asked]
    for split in asked:
        if split not in known:
            raise CaemError(f"This data has no split {split!r}. Choose among {', '.join(known)}.")
        if shift and split == "train":
            raise CaemError("--shift leaves train as it is, for the blind baselines. Choose another split.")
    return list(asked) or tests or [list(known)[-1]]


def _summary(config: ConfigDict, corpus: Corpus, ranked: dict[str, Ranked]) -> dict[str, Any]:
    run, benchmark, train = RunSettings.of(config), benchmark_of(config), corpus.splits.get("train")
    labelled = {split: corpus.splits[split] for split in ranked if corpus.splits[split][0].windows}
    scores = {
        split: metrics.summarise(score_ranked(ranked[split], queries))
        | {name: float(value) for name, value in benchmark.metrics(ranked[split], queries).items()}
        for split, queries in labelled.items()
    }
    return {
        "format_version": run_folder.FORMAT_VERSION,
        "name": run.name,
        "seed": run.seed,
        "splits": scores,
        "discount_ratio": discount_ratios(scores, benchmark.shifts),
        "made_up": benchmark.is_made_up,
        "baselines": blind_baselines(train, labelled) if train and train[0].windows else {},
        "features": corpus.describe_features(),
        "conventions": metrics.conventions(),
        "notes": corpus.caveats()
        + [f"{split} has no labels, so it has no scores." for split in ranked if split not in scores],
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


def write_predictions(run: run_folder.RunFolder, corpus: Corpus, results: Results) -> None:
    for split, ranked in results.ranked.items():
        files.write_json_lines(run.predictions(split), predictions.prediction_lines(corpus.splits[split], ranked))


def keep_for_report(evaluator: Evaluator, params: Params, corpus: Corpus, results: Results) -> dict[str, Any]:
    shown = [split for split in results.metrics["splits"] if split != "val"] or ["val"]
    return {
        "format_version": run_folder.FORMAT_VERSION,
        "cells": evaluator.model.backbone.cells.tolist(),
        "queries": {s: examples.extreme_queries(evaluator, params, corpus.splits[s], results.ranked[s]) for s in shown},
    }
