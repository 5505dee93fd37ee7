"""One file of predictions, set against annotations: its spans, its scores, and what looks wrong in it."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files, metrics
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.readers import units
from caem_jax.readers.annotations import Annotations
from caem_jax.readers.matching import match
from caem_jax.readers.predictions import UNIT_FLAG, PredictionFile, read_prediction_file, rival_sources

_TOO_GOOD = 98  # a mean IoU in percent, which people labelling the same moments do not reach


@dataclasses.dataclass(frozen=True)
class ScoredFile:
    spans: Float[np.ndarray, "queries ranks 3"]  # start and end in seconds, and score; NaN where there is none
    scores: metrics.PerQuery
    account: dict[str, Any]  # how the predictions were matched, and notes


def read_for(
    annotations: Annotations, path: files.PathLike, fields: str = "", unit: str = "", encoding: str = ""
) -> PredictionFile:
    if not annotations.queries[0].windows:
        raise CaemError(f"{annotations.path} has no true times, so nothing can be scored. Give a labelled split.")
    return read_prediction_file(
        path, fields=fields, unit=unit, encoding=encoding, videos={query.video for query in annotations.queries}
    )


def score_predictions(
    annotations: Annotations, file: PredictionFile, path: files.PathLike, *, inclusive: bool = False, clip: bool = True
) -> ScoredFile:
    queries = annotations.queries
    matching = match(annotations, file.predictions, path, file.hints)
    spans = np.full((len(queries), metrics.AP_DEPTH, 3), np.nan)
    unsorted = 0
    for row, query in enumerate(queries):
        prediction = matching.by_qid.get(query.qid)
        if prediction and prediction.spans:
            spans[row, : len(prediction.spans)] = prediction.spans[: metrics.AP_DEPTH]
            unsorted += any(earlier[2] < later[2] for earlier, later in itertools.pairwise(prediction.spans))
    durations = np.array([query.duration for query in queries])
    answered = ~np.isnan(spans[:, 0, 0])
    if file.unit.relative:
        if np.isnan(durations).any():
            raise CaemError(
                f"{path}: its times are shares of the video, but not every duration is known. Give --durations."
            )
        spans[..., :2] = np.round(spans[..., :2] * durations[:, None, None], 9)
    truths = [query.windows for query in queries]
    scores = metrics.score_queries(spans[..., :2], truths, durations, inclusive=inclusive, clip=clip)

    notes = file.notes + _doubts_about_unit(file.unit, spans[answered, 0], durations[answered], annotations)
    if unsorted:
        notes.append(f"{unsorted:,} predictions are not listed by falling score; the listed order is the ranking.")
    if file.unreadable:
        shown = some_of((quoted(answer, 80) for answer in dict.fromkeys(file.unreadable)), 3)
        notes.append(f"{len(file.unreadable):,} answers hold no span that can be read, and count as misses: {shown}")
    if blank := sum(not prediction.spans for prediction in file.predictions) - len(file.unreadable):
        notes.append(f"{blank:,} of the file's {len(file.predictions):,} predictions are blank, and count as misses.")
    if backwards := int((spans[:, 0, 1] < spans[:, 0, 0]).sum()):
        notes.append(f"{backwards:,} best spans end before they start, and count as misses.")
    if answered.any() and (scores["mIoU"][answered] > _TOO_GOOD).mean() > 0.9:
        if file.others:
            raise rival_sources(path, [file.source, *file.others], "the first holds the true times")
        notes.append(
            "Warning: nearly every prediction is its true moment. Check that this file does not hold the truth."
        )
    account = {
        "predictions": str(path),
        "matched_by": matching.method,
        "missing": int((~answered).sum()),
        "unreadable": len(file.unreadable),
        "unused": matching.unused,
        "ties": metrics.count_ties(scores),
        "notes": notes,
    }
    if answered.any() and (np.isnan(spans[..., 2]) == np.isnan(spans[..., 0])).all():
        precision, details = _mean_average_precision(annotations, spans, inclusive)
        scores = scores | precision
        account = account | details
    return ScoredFile(spans, scores, account)


def _doubts_about_unit(
    unit: units.Unit,
    best: Float[np.ndarray, "answered 3"],
    durations: Float[np.ndarray, " answered"],
    annotations: Annotations,
) -> list[str]:
    if not len(best):
        return []
    true_ends = [query.windows[0][1] for query in annotations.queries]
    ours = np.quantile(best[:, 1], 0.9)
    theirs = np.quantile(true_ends, 0.9)
    if doubt := units.doubt_about(best[:, 1], durations):
        sign = f"{doubt.sign}. They may be in {doubt.likely}"
    elif not theirs / 10 <= ours <= theirs * 10 and len(best) > len(true_ends) / 2:
        sign = f"nine in ten end by {ours:.4g}, and nine in ten true moments by {theirs:.4g}"
    else:
        return []
    if unit.name == "seconds" or (unit.name and doubt and not doubt.certain):
        return []
    return [
        f"Warning: the predicted times may not be {unit.name or 'seconds'}: {sign}. Give {UNIT_FLAG.format('UNIT')}."
    ]


def _mean_average_precision(
    annotations: Annotations, spans: Float[np.ndarray, "queries ranks 3"], inclusive: bool
) -> tuple[metrics.PerQuery, dict[str, Any]]:
    """Each query's AP, and its means by threshold and by length. As in QVHighlights' scorer, nothing is clipped."""
    truths = [annotations.unclipped.get(query.qid, query.windows) for query in annotations.queries]
    precision = metrics.average_precision(spans, truths)
    by_length = {}
    for name, (shortest, longest) in metrics.LENGTHS.items():
        kept = {
            row: windows
            for row, all_windows in enumerate(truths)
            if (windows := [(start, end) for start, end in all_windows if shortest < round(end - start, 9) <= longest])
        }
        if kept:
            own = spans[list(kept)]
            own_truths = list(kept.values())
            recalls = metrics.score_queries(
                own[..., :2], own_truths, np.full(len(own), np.nan), inclusive=inclusive, clip=False
            )
            by_length[name] = {
                "n": len(kept),
                "mAP": float(metrics.average_precision(own, own_truths).mean()),
                **{metric: float(recalls[metric].mean()) for metric in ("R@1,IoU=0.5", "R@1,IoU=0.7")},
            }
    at = dict(zip(metrics.AP_THRESHOLDS, precision.T, strict=True))
    details = {"by_length": by_length, "mAP_by_threshold": {str(key): float(ap.mean()) for key, ap in at.items()}}
    return {"mAP": precision.mean(axis=1), "mAP@0.5": at[0.5], "mAP@0.75": at[0.75]}, details
