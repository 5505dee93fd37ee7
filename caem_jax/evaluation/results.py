"""Scores the chosen weights on every split, and writes what a finished run holds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from caem_jax import files, metrics
from caem_jax.config.keys import RunSettings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.data.corpus import Corpus
from caem_jax.data.sources import benchmark_of
from caem_jax.evaluation import examples
from caem_jax.evaluation.evaluator import Evaluator, Ranked, blind_baselines, score_ranked
from caem_jax.inference.ranking import Ranking
from caem_jax.models.build import Params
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
    run, weight, benchmark = RunSettings.of(config), Ranking.of(config).weight, benchmark_of(config)
    grid = LAMBDA_GRID if lambdas and has_two_branches else ()
    scores, ranked, curves = {}, {}, {}
    for split in splits:
        queries = corpus.splits[split]
        ranked[split], *others = evaluator.rank(params, queries, [weight, *grid])
        if queries[0].windows:
            scores[split], *curve = (metrics.summarise(score_ranked(top, queries)) for top in (ranked[split], *others))
            scores[split] |= {name: float(value) for name, value in benchmark.metrics(ranked[split], queries).items()}
            curves[split] = dict(zip(map(str, grid), curve, strict=True))
    train = corpus.splits.get("train")
    labelled = {split: corpus.splits[split] for split in scores}
    summary = {
        "format_version": run_folder.FORMAT_VERSION,
        "name": run.name,
        "seed": run.seed,
        "splits": scores,
        "discount_ratio": discount_ratios(scores, benchmark.shifts),
        "made_up": benchmark.is_made_up,
        "baselines": blind_baselines(train, labelled) if train and train[0].windows else {},
        "lambda": weight if has_two_branches else None,
        "features": corpus.describe_features(),
        "precision": describe_precision(evaluator.model.dtype, evaluator.model.backbone.precision),
        "conventions": metrics.conventions(),
        "notes": corpus.caveats()
        + [f"{split} has no labels, so it has no scores." for split in splits if split not in scores],
    }
    return Results(summary | ({"by_lambda": curves} if grid else {}), ranked)


def discount_ratios(
    scores: dict[str, dict[str, float]], shifts: Sequence[tuple[str, str]] = USUAL_SHIFTS
) -> dict[str, dict[str, float | None]]:
    """(IID - OOD) / IID of every metric, for each shifted split."""
    return {
        shifted: {
            name: metrics.discount_ratio(value, scores[shifted][name])
            for name, value in scores[plain].items()
            if name != "n" and name in scores[shifted]
        }
        for shifted, plain in shifts
        if shifted in scores and plain in scores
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
