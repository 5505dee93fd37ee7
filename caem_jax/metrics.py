"""R@k, dR@k and mIoU in percent, and intervals bootstrapped by video."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.spans import span_iou

RANKS = (1, 5)
THRESHOLDS = (0.3, 0.5, 0.7)
HEADLINE = "R@1,IoU=0.5"
TIE = 1e-9
RESAMPLES = 1000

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
    durations: Float[np.ndarray, " n"],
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


def summarise(scores: PerQuery) -> dict[str, float]:
    return {"n": len(scores["mIoU"])} | {name: float(values.mean()) for name, values in scores.items()}


def bootstrap(scores: PerQuery, videos: Sequence[str]) -> dict[str, list[float]]:
    """95% intervals of the means. Whole videos are drawn, since a video's queries err together."""
    _, group, sizes = np.unique(np.asarray(videos), return_inverse=True, return_counts=True)
    totals = np.column_stack([np.bincount(group, values) for values in scores.values()])
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES):
        drawn = np.bincount(random.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
        means.append(drawn @ totals / (drawn @ sizes))
    return dict(zip(scores, np.percentile(means, [2.5, 97.5], axis=0).T.tolist(), strict=True))


def paired_difference(first: PerQuery, second: PerQuery) -> PerQuery:
    return {name: first[name] - second[name] for name in first}


def discount_ratio(iid: float, ood: float) -> float | None:
    """(IID - OOD) / IID: the share of a score that the shift takes away."""
    return (iid - ood) / iid if iid > 0 else None
