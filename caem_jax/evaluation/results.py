"""Scores the chosen weights on every split, and writes what a finished run holds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from caem_jax import files, metrics
from caem_jax.config.settings import Settings
from caem_jax.data.benchmarks import USUAL_SHIFTS
from caem_jax.data.corpus import Corpus
from caem_jax.devices import describe_precision
from caem_jax.errors import CaemError
from caem_jax.evaluation import zero_shot
from caem_jax.evaluation.audit import blind_windows, score_window
from caem_jax.evaluation.evaluator import Evaluator, Ranked, score_ranked
from caem_jax.evaluation.shifts import shifted
from caem_jax.models.build import Params
from caem_jax.readers import predictions
from caem_jax.readers.annotations import Query
from caem_jax.storage import outputs, run_folder

LAMBDA_GRID = tuple(round(0.2 * step, 1) for step in range(11))


@dataclasses.dataclass(frozen=True)
class Results:
    metrics: dict[str, Any]
    ranked: dict[str, Ranked]
    corpus: Corpus

    def prediction_lines(self) -> dict[str, list[dict[str, Any]]]:
        return {
            split: predictions.prediction_lines(self.corpus.splits[split], top) for split, top in self.ranked.items()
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
    evaluator: Evaluator, params: Params, corpus: Corpus, splits: list[str], lambdas: bool = False
) -> Results:
    """Scores for labelled splits and moments for all. With `lambdas`, scores over the grid of λ too."""
    settings = evaluator.settings
    weight = settings.ranking.weight
    has_two_branches = settings.model.has_two_branches
    grid = LAMBDA_GRID if lambdas and has_two_branches else ()
    ranked = {}
    curves = {}
    for split in splits:
        queries = corpus.splits[split]
        ranked[split], *others = evaluator.rank(params, queries, [weight, *grid])
        if queries[0].windows:
            curve = (metrics.summarise(score_ranked(top, queries)) for top in others)
            curves[split] = dict(zip(map(str, grid), curve, strict=True))
    summary = _summary(settings, corpus, ranked)
    summary |= {
        "lambda": weight if has_two_branches else None,
        "precision": describe_precision(evaluator.model.dtype, evaluator.model.backbone.precision),
    }
    if baseline := zero_shot.zero_shot_baseline(settings, corpus, evaluator.text, list(summary["splits"])):
        summary["zero_shot"] = baseline
    return Results(summary | ({"by_lambda": curves} if grid else {}), ranked, corpus)


def evaluate_zero_shot(settings: Settings, corpus: Corpus, splits: list[str], shift: float = 0.0) -> Results:
    """With `shift` seconds of noise in front of each video."""
    directions = zero_shot.directions_of(settings, corpus)
    zero_shot.warn_of_different_spaces(settings, corpus, directions)
    corpus = shifted(corpus, shift) if shift else corpus
    ranked = {split: zero_shot.rank_zero_shot(settings, corpus, directions, corpus.splits[split]) for split in splits}
    summary = _summary(settings, corpus, ranked)
    summary |= {"name": "zero-shot", "lambda": None, "shift": shift}
    seconds = settings.length_prior.moment_seconds
    summary["notes"] += [
        f"Zero-shot assumes moments of about {seconds:g} s (model.moment_seconds).",
        *shift_notes(shift),
    ]
    return Results(summary, ranked, corpus)


def shift_notes(shift: float) -> list[str]:
    return [f"Each video has {shift:g} s of noise in front, as in DCM's test."] if shift else []


def chosen_splits(corpus: Corpus, asked: Sequence[str], shift: float = 0.0) -> list[str]:
    """The asked splits, or else every test split."""
    known = corpus.splits
    tests = corpus.tests
    if "test" not in known and len(lone := [split for split in tests if split.startswith("test")]) == 1:
        asked = [lone[0] if split == "test" else split for split in asked]
    for split in asked:
        if split not in known:
            raise CaemError(f"This data has no split {split!r}. Choose among {', '.join(known)}.")
        if shift and split == "train":
            raise CaemError("--shift leaves train as it is, for the blind baselines. Choose another split.")
    return list(asked) or tests or [list(known)[-1]]


def _summary(settings: Settings, corpus: Corpus, ranked: dict[str, Ranked]) -> dict[str, Any]:
    benchmark = settings.data.benchmark
    train = corpus.splits.get("train")
    labelled = {split: corpus.splits[split] for split in ranked if corpus.splits[split][0].windows}
    scores = {
        split: metrics.summarise(score_ranked(ranked[split], queries))
        | {name: float(value) for name, value in benchmark.metrics(ranked[split], queries).items()}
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
