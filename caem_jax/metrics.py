"""R@k, dR@k, mIoU and mAP in percent, with intervals and p-values over videos and seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from caem_jax import metrics
from caem_jax.spans import span_iou

RANKS = (1, 5)
THRESHOLDS = (0.3, 0.5, 0.7)
HEADLINE = "R@1,IoU=0.5"
PRESENCE = "presence AUROC"
TIE = 1e-9
RESAMPLES = 1000
AP_THRESHOLDS = tuple(round(0.5 + 0.05 * step, 2) for step in range(10))
AP_DEPTH = 10
CLIP_SECONDS = 2  # Saliency is rated and predicted for clips of this length.
LENGTHS = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}  # QVHighlights' bands, in seconds

PerQuery = dict[str, Float[np.ndarray, " queries"]]


def conventions(inclusive: bool = False, clip: bool = True) -> dict[str, str]:
    return {
        "hit": f"IoU {'at or above' if inclusive else 'above'} the threshold; within 1e-9 is a tie",
        "clipping": "truth and predictions clipped to the video, unusable rows dropped"
        if clip
        else "nothing clipped or dropped",
        "missing": "a query without a prediction is a miss",
        "discount": "dR@k takes the best discount among the top k spans that hit",
    }


def score_queries(
    predictions: Float[np.ndarray, "queries ranks 2"],
    truths: Sequence[Sequence[tuple[float, float]]],
    durations: Real[np.ndarray, " queries"],
    *,
    inclusive: bool = False,
    clip: bool = True,
) -> PerQuery:
    """Every metric for every query. NaN pads predictions; a hit on any true window counts.

    A NaN duration is unknown: ends are then not clipped, and dR is left out.
    """
    counts = np.array([len(windows) for windows in truths])
    owner = np.repeat(np.arange(len(truths)), counts)
    firsts = np.cumsum(counts) - counts
    truth = np.array([window for windows in truths for window in windows], np.float64)[:, None]
    guess = predictions[owner, : max(RANKS)].astype(np.float64)
    length = durations[owner, None, None]
    if clip:
        guess = np.clip(guess, 0, np.nan_to_num(length, nan=np.inf))
    iou = np.nan_to_num(span_iou(guess, truth))
    discount = np.nan_to_num(np.prod(1 - np.abs(guess - truth) / length, axis=-1))

    def best(values: np.ndarray, k: int) -> np.ndarray:
        return 100.0 * np.maximum.reduceat(values[:, :k].max(axis=1), firsts)

    worth = {"R": np.ones_like(iou)} | ({} if np.isnan(durations).any() else {"dR": discount})
    scores = {}
    for name, value in worth.items():
        for k in RANKS:
            for threshold in THRESHOLDS:
                hit = iou >= threshold - TIE if inclusive else iou > threshold + TIE
                scores[f"{name}@{k},IoU={threshold}"] = best(np.where(hit, value, 0), k)
    return scores | {"mIoU": best(iou, 1)}


def count_ties(scores: PerQuery) -> dict[str, int]:
    """How many top spans have an IoU exactly at each threshold. These are the hits that `inclusive` adds."""
    return {str(threshold): int((np.abs(scores["mIoU"] / 100 - threshold) <= TIE).sum()) for threshold in THRESHOLDS}


def average_precision(
    predictions: Float[np.ndarray, "queries ranks 3"], truths: Sequence[Sequence[tuple[float, float]]]
) -> Float[np.ndarray, "queries thresholds"]:
    """QVHighlights' AP in percent, at each of `AP_THRESHOLDS`. Predictions are (start, end, score), padded with NaN.

    The first ten spans are sorted by score. Each claims the unclaimed true window that it overlaps most, if the IoU
    reaches the threshold.
    """
    first = predictions[:, :AP_DEPTH]
    ranked = np.take_along_axis(first[..., :2], np.argsort(-first[..., 2], axis=1, kind="stable")[..., None], axis=1)
    counts = np.array([len(windows) for windows in truths])
    thresholds = np.array(AP_THRESHOLDS)[:, None]
    result = np.zeros((len(truths), len(thresholds)))
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        windows = np.array(
            [truths[row][::-1] for row in rows.tolist()]
        )  # Among equals, the official scorer takes the last.
        free = np.ones((len(rows), len(thresholds), count), bool)
        hits = []
        for rank in range(ranked.shape[1]):
            iou = np.nan_to_num(span_iou(ranked[rows, rank, None], windows))[:, None]
            open_iou = np.where(free & (iou >= thresholds - TIE), iou, 0)
            hits.append(open_iou.max(axis=-1) > 0)
            free &= ~(hits[-1][..., None] & (np.arange(count) == open_iou.argmax(axis=-1)[..., None]))
        hit = np.stack(hits, axis=-1)
        precision = hit.cumsum(axis=-1) / np.arange(1, hit.shape[-1] + 1)
        monotone = np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
        result[rows] = 100 * (monotone * hit).sum(axis=-1) / count
    return result


def auroc(present: Float[np.ndarray, " queries"], absent: Float[np.ndarray, " others"]) -> float:
    """In percent: how often a score of `present` lies above one of `absent`. A tie counts half."""
    ordered = np.sort(absent)
    below = np.searchsorted(ordered, present, "left") + np.searchsorted(ordered, present, "right")
    return float(50 * below.mean() / len(absent))


def summarise(scores: PerQuery) -> dict[str, float]:
    return {"n": len(scores["mIoU"])} | {name: float(values.mean()) for name, values in scores.items()}


def resampled_means(scores: PerQuery, videos: Sequence[str]) -> Float[np.ndarray, "resamples metrics"]:
    """Each metric's mean in every resample. Whole videos are drawn, since a video's queries err together."""
    _, group, sizes = np.unique(np.asarray(videos), return_inverse=True, return_counts=True)
    totals = np.column_stack([np.bincount(group, values) for values in scores.values()])
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES):
        drawn = np.bincount(random.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
        means.append(drawn @ totals / (drawn @ sizes))
    return np.array(means)


def bootstrap(scores: PerQuery, videos: Sequence[str]) -> dict[str, list[float]]:
    """95% intervals of the means, over resamples of videos."""
    intervals = np.percentile(resampled_means(scores, videos), [2.5, 97.5], axis=0)
    return dict(zip(scores, intervals.T.tolist(), strict=True))


def paired_difference(first: PerQuery, second: PerQuery) -> PerQuery:
    return {name: first[name] - second[name] for name in first if name in second}


def discount_ratio(iid: float, ood: float) -> float | None:
    """(IID - OOD) / IID: the share of a score that the shift takes away."""
    return (iid - ood) / iid if iid > 0 else None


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
    errors = by_videos
    random = np.random.default_rng(1)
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
    count = len(seeds)
    (_, group, sizes) = np.unique(np.asarray(videos), return_inverse=True, return_counts=True)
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
) -> Float[np.ndarray, "draws metrics"]:
    """Errors with the variance of both resamplings, and with the wide tails of Student's t, since a few seeds tell
    their own spread only roughly. The degrees of freedom are Welch and Satterthwaite's."""
    video_variance = by_videos.var(axis=0)
    seed_variances = np.array([errors.var(axis=0) for errors in by_seeds])
    seed_variance = seed_variances.sum(axis=0)
    variance = np.maximum(video_variance + seed_variance - counted_twice, np.maximum(video_variance, seed_variance))
    doubt = (seed_variances**2 / np.array(freedom)[:, None]).sum(axis=0)
    degrees = np.clip(variance**2 / np.maximum(doubt, 1e-30), 1, 1e6)
    return np.sqrt(variance) * random.standard_t(degrees, (20 * metrics.RESAMPLES, len(degrees)))
