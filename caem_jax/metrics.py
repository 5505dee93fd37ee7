"""R@k, dR@k, mIoU and mAP in percent, and intervals bootstrapped by video."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Real

from caem_jax.spans import span_iou

RANKS = (1, 5)
THRESHOLDS = (0.3, 0.5, 0.7)
HEADLINE = "R@1,IoU=0.5"
TIE = 1e-9
RESAMPLES = 1000
AP_THRESHOLDS = tuple(round(0.5 + 0.05 * step, 2) for step in range(10))
AP_DEPTH = 10
LENGTHS = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}  # QVHighlights' bands, in seconds

PerQuery = dict[str, Float[np.ndarray, " n"]]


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
    predictions: Float[np.ndarray, "n k 2"],
    truths: Sequence[Sequence[tuple[float, float]]],
    durations: Real[np.ndarray, " n"],
    *,
    inclusive: bool = False,
    clip: bool = True,
) -> PerQuery:
    """Every metric for every query. NaN pads predictions; a hit on any true window counts.

    A NaN duration is unknown: ends are then not clipped, and dR is left out.
    """
    counts = np.array([len(windows) for windows in truths])
    owner, firsts = np.repeat(np.arange(len(truths)), counts), np.cumsum(counts) - counts
    truth = np.array([window for windows in truths for window in windows], np.float64)[:, None]
    guess, length = predictions[owner, : max(RANKS)].astype(np.float64), durations[owner, None, None]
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
    predictions: Float[np.ndarray, "n k 3"], truths: Sequence[Sequence[tuple[float, float]]]
) -> Float[np.ndarray, "n thresholds"]:
    """QVHighlights' AP in percent, at each of `AP_THRESHOLDS`. Predictions are (start, end, score), padded with NaN.

    The first ten spans are sorted by score. Each claims the unclaimed true window that it overlaps most, if the IoU
    reaches the threshold.
    """
    first = predictions[:, :AP_DEPTH]
    ranked = np.take_along_axis(first[..., :2], np.argsort(-first[..., 2], axis=1, kind="stable")[..., None], axis=1)
    counts, thresholds = np.array([len(windows) for windows in truths]), np.array(AP_THRESHOLDS)[:, None]
    result = np.zeros((len(truths), len(thresholds)))
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        windows = np.array(
            [truths[row][::-1] for row in rows.tolist()]
        )  # Among equals, the official scorer takes the last.
        free, hits = np.ones((len(rows), len(thresholds), count), bool), []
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
