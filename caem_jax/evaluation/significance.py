"""Intervals and p-values that count both sources of chance: which videos were tested, and which seeds were trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import metrics
from caem_jax.metrics import PerQuery


class Outcome(NamedTuple):
    value: float
    interval: list[float]  # 95%
    p_value: float  # two-sided, against a true value of 0


def p_text(p_value: float) -> str:
    """1,000 resamples cannot tell apart values below about 0.002."""
    return "<0.002" if p_value < 0.002 else f"{p_value:.3f}"


def over_seeds(seeds: Sequence[PerQuery]) -> PerQuery:
    """Each query's scores, averaged over the seeds."""
    return {name: np.mean([seed[name] for seed in seeds], axis=0) for name in seeds[0] if all(name in s for s in seeds)}


def compare(first: Sequence[PerQuery], second: Sequence[PerQuery], videos: Sequence[str]) -> dict[str, Outcome]:
    """The mean of `first` less that of `second`, each given as its seeds' scores on the same queries.

    Without a `second`, it is the mean of `first`. Both systems meet the same resampled videos, which pairs them.
    The seeds of each are resampled apart, since seed 0 of one system has nothing in common with seed 0 of another.
    """
    scores = metrics.paired_difference(over_seeds(first), over_seeds(second)) if second else over_seeds(first)
    values = np.array([each.mean() for each in scores.values()])
    by_videos = metrics.resampled_means(scores, videos) - values
    errors, random = by_videos, np.random.default_rng(1)
    if systems := [seeds for seeds in (first, second) if len(seeds) > 1]:
        parts = [_seed_errors(seeds, list(scores), videos, random) for seeds in systems]
        by_seeds, counted_twice, freedom = zip(*parts, strict=True)
        errors = _combine(by_videos, by_seeds, np.sum(counted_twice, axis=0), freedom, random)
    draws = values + errors
    tail = np.minimum((draws <= metrics.TIE).sum(axis=0), (draws >= -metrics.TIE).sum(axis=0))
    p_values = np.minimum(2 * (tail + 1) / (len(draws) + 1), 1)
    intervals = np.percentile(draws, [2.5, 97.5], axis=0).T.tolist()
    return dict(zip(scores, map(Outcome, values.tolist(), intervals, p_values.tolist()), strict=True))


def _seed_errors(
    seeds: Sequence[PerQuery], names: list[str], videos: Sequence[str], random: np.random.Generator
) -> tuple[Float[np.ndarray, "resamples metrics"], Float[np.ndarray, " metrics"], int]:
    """The errors of one system's mean over resampled seeds, the variance that they share with resampled videos, and
    their degrees of freedom. The shared part is how seeds differ from video to video."""
    count, (_, group, sizes) = len(seeds), np.unique(np.asarray(videos), return_inverse=True, return_counts=True)
    totals = np.array([[np.bincount(group, seed[name]) for name in names] for seed in seeds])
    totals -= totals.mean(axis=0)
    means = totals.sum(axis=-1) / sizes.sum()
    # Drawing one seed fewer than there are gives the mean its unbiased variance.
    errors = means[random.integers(count, size=(metrics.RESAMPLES, count - 1))].mean(axis=1)
    residuals = (totals - means[..., None] * sizes) / sizes.sum()
    return errors, (residuals**2).sum(axis=(0, 2)) / (count * (count - 1)), count - 1


def _combine(
    by_videos: Float[np.ndarray, "resamples metrics"],
    by_seeds: Sequence[Float[np.ndarray, "resamples metrics"]],
    counted_twice: Float[np.ndarray, " metrics"],
    freedom: Sequence[int],
    random: np.random.Generator,
) -> Float[np.ndarray, "resamples metrics"]:
    """Errors with the variance of both resamplings, and with the wide tails of Student's t, since a few seeds tell
    their own spread only roughly. The degrees of freedom are Welch and Satterthwaite's."""
    video_variance, seed_variances = by_videos.var(axis=0), np.array([errors.var(axis=0) for errors in by_seeds])
    seed_variance = seed_variances.sum(axis=0)
    variance = np.maximum(video_variance + seed_variance - counted_twice, np.maximum(video_variance, seed_variance))
    doubt = (seed_variances**2 / np.array(freedom)[:, None]).sum(axis=0)
    degrees = np.clip(variance**2 / np.maximum(doubt, 1e-30), 1, 1e6)
    return np.sqrt(variance) * random.standard_t(degrees, (20 * metrics.RESAMPLES, len(degrees)))
