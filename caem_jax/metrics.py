"""Recall, mAP, highlights and rejection in percent, with intervals and p-values over videos and seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real

from caem_jax.errors import CaemError, argument, quoted
from caem_jax.spans import span_iou

RANKS = (1, 5)
MOST_RANKS = 1000
THRESHOLDS = (0.3, 0.5, 0.7)
HEADLINE = "R@1,IoU=0.5"
PRESENCE = "presence AUROC"
TIE = 1e-9
RESAMPLES = 1000
LEVELS = {"fair": 2, "good": 3, "very good": 4}  # the least rating of a highlight
AP_THRESHOLDS = tuple(round(0.5 + 0.05 * step, 2) for step in range(10))
AP_DEPTH = 10
CLIP_SECONDS = 2  # Saliency is rated and predicted for clips of this length.
LENGTHS = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}  # QVHighlights' bands, in seconds

PerQuery = dict[str, Float[np.ndarray, " queries"]]  # NaN where a metric does not apply to a query
Scores = dict[str, float]  # by metric, and the number of queries as "n"
Numbers = str | Sequence[float] | np.ndarray  # as text, they are joined by commas


def _numbers(given: Numbers, name: str, most: float, whole: bool) -> tuple[Any, ...]:
    try:
        parts = given.split(",") if isinstance(given, str) else np.ravel(given)
        values = sorted({round(float(each), 6) for each in parts})  # They name metrics, so a float's error must go.
    except (TypeError, ValueError):
        values = []
    if not values or not all(0 < value <= most and (value.is_integer() or not whole) for value in values):
        wanted, example = ("whole numbers", "1,5,10") if whole else ("numbers", "0.1,0.3,0.5")
        raise CaemError(
            f"{argument(name)} (eval.{name} in a config) takes {wanted} above 0 and up to {most:,}, "
            f"as in {example}, not {quoted(given)}."
        )
    return tuple(map(int, values) if whole else values)


class Rules(NamedTuple):
    """What is scored, and by which conventions."""

    ious: tuple[float, ...] = THRESHOLDS
    ranks: tuple[int, ...] = RANKS
    inclusive: bool = False
    reject_below: float = 0.5
    clip: bool = True
    corpus: bool = False

    def changed(self, ious: Numbers | None = None, ranks: Numbers | None = None, **others: Any) -> "Rules":
        """With a user's values, where None leaves a rule as it is."""
        given = {name: value for name, value in others.items() if value is not None}
        if not 0 <= given.get("reject_below", 0) <= 1:
            raise CaemError(
                f"{argument('reject_below')} (eval.reject_below in a config) is a presence from 0 to 1, such as 0.5."
            )
        if ious is not None:
            given["ious"] = _numbers(ious, "ious", 1, whole=False)
        if ranks is not None:
            given["ranks"] = _numbers(ranks, "ranks", MOST_RANKS, whole=True)
        return self._replace(**given)

    @property
    def depth(self) -> int:
        """How many of a query's spans count."""
        return max(AP_DEPTH, *self.ranks)

    def columns(self, usual: Sequence[str]) -> list[str]:
        """The metrics that a table shows: the `usual` ones, unless other IoUs or ranks were asked for."""
        if (self.ious, self.ranks) == (THRESHOLDS, RANKS):
            return list(usual)
        return [f"R@{k},IoU={iou}" for k in self.ranks for iou in self.ious] + [n for n in usual if "IoU=" not in n]

    def conventions(self) -> dict[str, str]:
        return {
            "hit": f"IoU {'at or above' if self.inclusive else 'above'} the threshold; within 1e-9 is a tie",
            "clipping": "truth and predictions clipped to the video, unusable rows dropped"
            if self.clip
            else "nothing clipped or dropped",
            "missing": "a query without a prediction is a miss",
            "discount": "dR@k takes the best discount among the top k spans that hit",
        } | ({"corpus": "spans are ranked across videos, and one in another video is a miss"} if self.corpus else {})


USUAL = Rules()


def score_queries(
    predictions: Float[np.ndarray, "queries ranks 2"],
    truths: Sequence[Sequence[tuple[float, float]]],
    durations: Real[np.ndarray, " queries"],
    rules: Rules = USUAL,
) -> PerQuery:
    """R@k, dR@k and mIoU for every query. NaN pads predictions; a hit on any true window counts.

    A NaN duration is unknown: ends are then not clipped, and dR is left out.
    """
    counts = np.array([len(windows) for windows in truths])
    owner = np.repeat(np.arange(len(truths)), counts)
    firsts = np.cumsum(counts) - counts
    truth = np.array([window for windows in truths for window in windows], np.float64)[:, None]
    guess = predictions[owner, : max(rules.ranks)].astype(np.float64)
    length = durations[owner, None, None]
    if rules.clip:
        guess = np.clip(guess, 0, np.nan_to_num(length, nan=np.inf))
    iou = np.nan_to_num(span_iou(guess, truth))
    discount = np.nan_to_num(np.prod(1 - np.abs(guess - truth) / length, axis=-1))

    def best(values: np.ndarray, k: int) -> np.ndarray:
        return 100.0 * np.maximum.reduceat(values[:, :k].max(axis=1), firsts)

    def hits(threshold: float) -> np.ndarray:
        return (iou > 0) & (iou >= threshold - TIE if rules.inclusive else iou > threshold + TIE)

    worth = {"R": np.ones_like(iou)} | ({} if np.isnan(durations).any() else {"dR": discount})
    scores = {
        f"{name}@{k},IoU={threshold}": best(hits(threshold) * value, k)
        for name, value in worth.items()
        for k in rules.ranks
        for threshold in rules.ious
    }
    # The audit and the figures rest on the headline, so it is there whatever was asked for.
    return scores | {HEADLINE: best(hits(0.5), 1), "mIoU": best(iou, 1)}


def count_ties(scores: PerQuery, ious: Sequence[float]) -> dict[str, int]:
    """How many top spans have an IoU exactly at each threshold. These are the hits that `inclusive` adds."""
    return {str(threshold): int((np.abs(scores["mIoU"] / 100 - threshold) <= TIE).sum()) for threshold in ious}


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


def whole_clips(duration: float) -> int:
    """How many clips of `CLIP_SECONDS` a video has. A shorter video is one."""
    return max(int(duration // CLIP_SECONDS), 1)


def saliency_from_spans(top: Float[np.ndarray, "ranks 3"], clips: int) -> Float[np.ndarray, " clips"]:
    """A clip gets the score of each span that covers it: all of it at the span's middle, and half at its ends."""
    start, end, score = top[top[:, 1] > top[:, 0]].T[..., None]
    edges = CLIP_SECONDS * np.arange(clips + 1)[None]
    covered = np.diff(edges.clip(start, end)) / CLIP_SECONDS
    off_centre = np.abs((edges[:, :-1] + edges[:, 1:]) - (start + end)) / (end - start)
    return (score * covered * (1 - off_centre.clip(0, 1) / 2)).sum(axis=0)


def highlights(saliency: Float[np.ndarray, " given"], ratings: Float[np.ndarray, "clips raters"]) -> dict[str, float]:
    """One query's highlight AP and HIT@1 at each of `LEVELS`, as QVHighlights' scorer has them.

    AP is averaged over the raters, and a hit needs only one. Clips of equal saliency count as one step of the curve.
    """
    clips = len(ratings)
    padded = np.pad(saliency[:clips], (0, max(clips - len(saliency), 0)))
    order = np.argsort(-padded)
    steps = np.flatnonzero(np.diff(padded[order], append=-np.inf))
    best = int(saliency.argmax()) if len(saliency) else clips
    scores = {}
    for level, least in LEVELS.items():
        is_highlight = ratings >= least
        found = is_highlight[order].cumsum(axis=0)[steps]
        monotone = np.maximum.accumulate((found / (steps + 1)[:, None])[::-1])[::-1]
        rises = np.diff(found, axis=0, prepend=0) > 0
        precision = (monotone * rises).sum(axis=0) / rises.sum(axis=0).clip(1)
        scores[f"highlight mAP,{level}"] = 100 * float(precision.mean()) if len(saliency) else 0.0
        scores[f"highlight HIT@1,{level}"] = 100.0 * is_highlight[best : best + 1].any()
    return scores


def auroc(
    presence: Float[np.ndarray, " queries"], is_there: Bool[np.ndarray, " queries"]
) -> Float[np.ndarray, " queries"]:
    """Each query's part in the AUROC, which is how often a present query scores above an absent one. Ties count half.

    These are the jackknife's pseudo-values: their mean is the AUROC, and resampling them gives its interval.
    """
    wins = np.empty(len(presence))
    for side, sign in ((is_there, 1), (~is_there, -1)):
        others = np.sort(sign * presence[~side])
        below = sum(np.searchsorted(others, sign * presence[side], end) for end in ("left", "right"))
        wins[side] = 50 * below / len(others)
    area = wins[is_there].mean()
    return area + (wins - area) / np.where(is_there, is_there.mean(), 1 - is_there.mean())


def spread(scores: PerQuery, among: Bool[np.ndarray, " all"]) -> dict[str, Float[np.ndarray, " all"]]:
    """The scores of some queries, in their places among all."""
    table = np.full((len(scores), len(among)), np.nan)
    table[:, among] = list(scores.values())
    return dict(zip(scores, table, strict=True))


def counted(scores: PerQuery, metric: str = "mIoU") -> int:
    """How many queries the metric applies to."""
    return int(np.isfinite(scores[metric]).sum())


def summarise(scores: PerQuery) -> Scores:
    return {"n": counted(scores)} | {name: float(np.nanmean(values)) for name, values in scores.items()}


def _by_video(
    columns: Sequence[Float[np.ndarray, " queries"]], videos: Sequence[str]
) -> tuple[Float[np.ndarray, "videos metrics"], Float[np.ndarray, "videos metrics"]]:
    """Each video's sum of each metric, and the number of its queries that the metric applies to."""
    group = np.unique(np.asarray(videos), return_inverse=True)[1]
    totals = np.column_stack([np.bincount(group, np.nan_to_num(values)) for values in columns])
    return totals, np.column_stack([np.bincount(group, np.isfinite(values)) for values in columns])


def _resampled_means(scores: PerQuery, videos: Sequence[str]) -> Float[np.ndarray, "resamples metrics"]:
    """Each metric's mean in every resample. Whole videos are drawn, since a video's queries err together."""
    totals, sizes = _by_video(list(scores.values()), videos)
    random = np.random.default_rng(0)
    means = np.tile(totals.sum(axis=0) / sizes.sum(axis=0), (RESAMPLES, 1))  # for a draw without such a query
    for row in means:
        drawn = np.bincount(random.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
        queries = drawn @ sizes
        np.divide(drawn @ totals, queries, out=row, where=queries > 0)
    return means


def discount_ratio(iid: float, ood: float) -> float | None:
    """(IID - OOD) / IID: the share of a score that the shift takes away."""
    return (iid - ood) / iid if iid > 0 else None


class Outcomes(NamedTuple):
    """Scores or their differences, each by metric, and how sure they are. Runs, `score` and `report` all give these."""

    means: dict[str, float]
    intervals: dict[str, list[float]]  # 95%
    p_values: dict[str, float]  # two-sided, against a true value of 0


def p_text(p_value: float) -> str:
    """1,000 resamples cannot tell apart values below about 0.002."""
    return "<0.002" if p_value < 0.002 else f"{p_value:.3f}"


def over_seeds(seeds: Sequence[PerQuery]) -> PerQuery:
    """Each query's scores, averaged over the seeds."""
    return {name: np.mean([seed[name] for seed in seeds], axis=0) for name in seeds[0] if all(name in s for s in seeds)}


def bootstrap(first: Sequence[PerQuery], videos: Sequence[str], second: Sequence[PerQuery] = ()) -> Outcomes:
    """The mean of `first`, less that of any `second`, each given as its seeds' scores on the same queries.

    Both systems meet the same resampled videos, which pairs them. The seeds of each are resampled apart, since seed 0
    of one system has nothing in common with seed 0 of another.
    """
    scores = over_seeds(first)
    if second:
        others = over_seeds(second)
        scores = {name: own - others[name] for name, own in scores.items() if name in others}
    values = np.array([np.nanmean(each) for each in scores.values()])
    draws = _resampled_means(scores, videos)
    random = np.random.default_rng(1)
    if systems := [seeds for seeds in (first, second) if len(seeds) > 1]:
        parts = [_seed_errors(seeds, list(scores), videos, random) for seeds in systems]
        by_seeds, counted_twice, freedom = zip(*parts, strict=True)
        draws = values + _combine(draws - values, by_seeds, np.sum(counted_twice, axis=0), freedom, random)
    tail = np.minimum((draws <= TIE).sum(axis=0), (draws >= -TIE).sum(axis=0))
    p_values = np.minimum(2 * (tail + 1) / (len(draws) + 1), 1)
    ends = np.percentile(draws, [2.5, 97.5], axis=0).T
    # On a few queries, an AUROC's pseudo-values can put its interval past the ends of the scale.
    is_area = np.array([name.startswith(PRESENCE) and not second for name in scores])
    ends[is_area] = ends[is_area].clip(0, 100)
    return Outcomes(*(dict(zip(scores, own.tolist(), strict=True)) for own in (values, ends, p_values)))


def _seed_errors(
    seeds: Sequence[PerQuery], names: list[str], videos: Sequence[str], random: np.random.Generator
) -> tuple[Float[np.ndarray, "resamples metrics"], Float[np.ndarray, " metrics"], int]:
    """The errors of one system's mean over resampled seeds, the variance that they share with resampled videos, and
    their degrees of freedom. The shared part is how seeds differ from video to video."""
    count = len(seeds)
    totals, sizes = np.stack([_by_video([seed[name] for name in names], videos) for seed in seeds], axis=1)
    totals -= totals.mean(axis=0)
    queries = sizes.sum(axis=1, keepdims=True)
    means = (totals / queries).sum(axis=1)
    # Drawing one seed fewer than there are gives the mean its unbiased variance.
    errors = means[random.integers(count, size=(RESAMPLES, count - 1))].mean(axis=1)
    residuals = (totals - means[:, None] * sizes) / queries
    return errors, (residuals**2).sum(axis=(0, 1)) / (count * (count - 1)), count - 1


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
    return np.sqrt(variance) * random.standard_t(degrees, (20 * RESAMPLES, len(degrees)))
