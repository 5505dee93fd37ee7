"""One file of predictions, set against annotations: its spans, its scores, and what looks wrong in it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax import files, metrics
from caem_jax.errors import CaemError, argument, quoted, some_of
from caem_jax.evaluation.answers import Answers, Ranked, score_answers
from caem_jax.readers import units
from caem_jax.readers.annotations import Annotations, Query, read_annotations
from caem_jax.readers.fields import VideoIds
from caem_jax.readers.matching import match
from caem_jax.readers.predictions import Prediction, PredictionFile, read_prediction_file, rival_sources

_TOO_GOOD = 98  # a mean IoU in percent, which people labelling the same moments do not reach


class NeverAsked(CaemError):
    """The predictions have no line for a whole set of absent queries."""


class Account(NamedTuple):
    """How a file's predictions were matched, and the parts of its mAP. The fields are keys of `score`'s result."""

    predictions: str
    matched_by: str
    missing: int
    unreadable: int
    unused: int
    ties: dict[str, int]
    notes: list[str]
    by_length: dict[str, metrics.Scores] | None = None
    mAP_by_threshold: dict[str, float] | None = None


class ScoredFile(NamedTuple):
    spans: Ranked  # of the queries that have a moment
    scores: metrics.PerQuery  # of those, and then of the absent ones
    account: Account


class FileFormats(NamedTuple):
    """How files are read. The fields are the arguments of `score`."""

    durations: Sequence[files.Path] = ()
    fields: str = ""
    unit: str = ""
    prediction_fields: str = ""
    prediction_unit: str = ""
    encoding: str = ""

    def annotations(self, path: files.PathLike, clip: bool = True) -> Annotations:
        return read_annotations(
            path, clip=clip, duration_files=self.durations, fields=self.fields, unit=self.unit, encoding=self.encoding
        )

    def predictions(self, path: files.PathLike, truth: Annotations, corpus: bool = False) -> PredictionFile:
        if not truth.queries[0].windows:
            raise CaemError(f"{truth.path} has no true times, so nothing can be scored. Give a labelled split.")
        videos = {query.video for query in truth.queries}
        return read_prediction_file(
            path,
            fields=self.prediction_fields,
            unit=self.prediction_unit,
            encoding=self.encoding,
            videos=videos,
            corpus=corpus,
        )


def with_absent(annotations: Annotations, absent: Sequence[Query], own_videos: bool = False) -> Annotations:
    """With these absent queries too, or those on its `own_videos`. A set that it already has is not added again."""
    find = functools.cache(VideoIds({query.video for query in annotations.rows}, annotations.path).find)
    known = {query.absent for query in annotations.absent}
    new = [query for query in absent if query.absent not in known and (find(query.video) or not own_videos)]
    added = [query._replace(video=find(query.video) or query.video) for query in new]
    return dataclasses.replace(annotations, absent=annotations.absent + added)


def _answers(queries: Sequence[Query], found: Sequence[Prediction], rules: metrics.Rules) -> Answers:
    ranked = np.full((len(queries), rules.depth, 3), np.nan)
    for top, query, own in zip(ranked, queries, found, strict=True):
        spans = own.spans
        if own.videos and not rules.corpus:
            spans = [span for span, video in zip(spans, own.videos, strict=True) if video == query.video]
        if spans:
            top[: len(spans)] = spans[: rules.depth]
    saliency = [own.saliency for own in found]
    answers = Answers(ranked, np.array([own.presence for own in found]), saliency if any(saliency) else None)
    if not rules.corpus:
        return answers
    return answers._replace(
        videos=[own.videos[: rules.depth] for own in found],
        ranked_videos=[own.ranked_videos or list(dict.fromkeys(own.videos)) for own in found],
    )


def _counted(
    annotations: Annotations, has_line: Bool[np.ndarray, " asked"], rules: metrics.Rules, path: files.PathLike
) -> tuple[Bool[np.ndarray, " asked"], list[str]]:
    """Which queries count, and notes. Silence rejects an absent query, unless the system was hardly asked it."""
    asked = annotations.asked
    if rules.corpus:  # That a query is absent from one video says nothing of the others.
        return np.arange(len(asked)) < len(annotations.queries), []
    videos = {query.video for query in annotations.rows}
    counted = has_line | np.array([query.video in videos for query in asked])
    notes = []
    for name in dict.fromkeys(query.absent for query in annotations.absent):
        own = np.array([query.absent == name for query in asked])
        if not has_line[own].any():
            remedy = "Add a line for each, with its video and its sentence, and with no span if it is rejected."
            if not any(query.absent == name for query in annotations.rows):
                raise NeverAsked(
                    f"{path} has no line for any of the absent queries of {name}. {remedy} For a model of caem-jax, "
                    "`caem evaluate --model=RUN --absent=FILE --output=FOLDER` writes them into FOLDER/predictions/."
                )
            counted[own] = False
            notes.append(f"No absent query of {name} has a line, so they are not scored. {remedy}")
            continue
        if silent := (own & counted & ~has_line).sum():
            notes.append(f"{silent:,} absent queries of {name} have no line, and count as rejected.")
        if others := (own & ~counted).sum():
            notes.append(f"{others:,} absent queries of {name} are on other videos and have no line, and are left out.")
    return counted, notes


def _notes_on_lists(queries: Sequence[Query], found: Sequence[Prediction], rules: metrics.Rules) -> list[str]:
    notes = []
    if unsorted := sum(any(a[2] < b[2] for a, b in itertools.pairwise(own.spans)) for own in found):
        notes.append(f"{unsorted:,} predictions are not listed by falling score; the listed order is the ranking.")
    is_unscored = [math.isnan(score) for own in found for _, _, score in own.spans[: rules.depth]]
    if any(is_unscored) and not all(is_unscored):
        notes.append(f"{sum(is_unscored):,} of {len(is_unscored):,} spans have no score, and mAP needs one for each.")
    longest = max(len(own.spans) for own in found)
    if max(rules.ranks) > max(longest, *metrics.RANKS):
        notes.append(f"No query has more than {longest} spans, so recall at higher ranks equals that at {longest}.")
    pairs = list(zip(queries, found, strict=True))
    elsewhere = any(video != query.video for query, own in pairs for video in own.videos)
    if elsewhere and not rules.corpus:
        notes.append(
            f"Warning: spans in other videos were taken out of each ranking. With {argument('corpus', True)} they are "
            "misses."
        )
    if rules.corpus and not elsewhere:
        notes.append("Warning: every span is in its query's own video. Check that the system was not told the video.")
    rated = [own for query, own in pairs if query.saliency and own.place]
    if 0 < (lacking := sum(not own.saliency for own in rated)) < len(rated):
        notes.append(f"Warning: {lacking:,} of {len(rated):,} predictions have no saliency, and score 0 on highlights.")
    if unfit := sum(
        abs(len(own.saliency) - q.clips) > 1 for q, own in pairs if q.saliency and q.duration > 0 and own.saliency
    ):
        notes.append(
            f"Warning: {unfit:,} predictions do not have one saliency score for each {metrics.CLIP_SECONDS} s clip. "
            "They are cut, or filled up with zeros."
        )
    return notes


def score_predictions(
    annotations: Annotations, file: PredictionFile, path: files.PathLike, rules: metrics.Rules = metrics.USUAL
) -> ScoredFile:
    queries = annotations.queries
    asked = annotations.asked
    matching = match(annotations, file, path)
    found = [matching.by_query.get(query, Prediction("", None, None, None, [])) for query in asked]
    answers = _answers(asked, found, rules)
    durations = np.array([query.duration for query in queries])
    if file.unit.relative:
        if np.isnan(durations).any():
            raise CaemError(
                f"{path}: its times are shares of the video, but not every duration is known. Give "
                f"{argument('durations')}."
            )
        times = answers.ranked[: len(queries), :, :2]
        times[:] = np.round(times * durations[:, None, None], 9)
    counted, absent_notes = _counted(
        annotations, np.array([query in matching.by_query for query in asked]), rules, path
    )
    scores = score_answers(
        answers.only(counted), list(itertools.compress(asked, counted)), rules, annotations.unclipped
    )
    scores = metrics.spread(scores, counted)

    spans = answers.in_own_video(queries)
    answered = ~np.isnan(spans[:, 0, 0])
    placed = answered & (spans[:, 0, :2].any(axis=1) if rules.corpus else True)
    notes = file.notes + _doubts_about_unit(file.unit, spans[placed, 0], durations[placed], annotations, path)
    notes += _notes_on_lists(asked, found, rules) + absent_notes
    if file.unreadable:
        shown = some_of((quoted(answer, 80) for answer in dict.fromkeys(file.unreadable)), 3)
        notes.append(f"{len(file.unreadable):,} answers hold no span that can be read, and count as misses: {shown}")
    abstained = sum(bool(own.place) and not own.spans for own in found[len(queries) :])
    if (blank := sum(not own.spans for own in file.predictions) - len(file.unreadable) - abstained) > 0:
        notes.append(f"{blank:,} of the file's {len(file.predictions):,} predictions are blank, and count as misses.")
    if backwards := int((spans[:, 0, 1] < spans[:, 0, 0]).sum()):
        notes.append(f"{backwards:,} best spans end before they start, and count as misses.")
    if answered.any() and (scores["mIoU"][: len(queries)][answered] > _TOO_GOOD).mean() > 0.9:
        if file.others:
            raise rival_sources(path, [file.source, *file.others], "the first holds the true times")
        notes.append(
            "Warning: nearly every prediction is its true moment. Check that this file does not hold the truth."
        )
    ties = metrics.count_ties(scores, rules.ious)
    if any(ties.values()) and not rules.inclusive and any(query.saliency for query in queries):
        notes.append(
            "An IoU equal to the threshold counts as a miss here, which lowers R@1. These labels look like "
            "QVHighlights', whose own scorer counts it as a hit. To compare with its figures, give "
            f"{argument('inclusive', True)}."
        )
    missing = int((~answered).sum())
    account = Account(str(path), matching.method, missing, len(file.unreadable), matching.unused, ties, notes)
    if "mAP" in scores:
        account = _with_parts_of_map(account, annotations, spans, rules)
    return ScoredFile(spans, scores, account)


def _doubts_about_unit(
    unit: units.Unit,
    best: Float[np.ndarray, "answered 3"],
    durations: Float[np.ndarray, " answered"],
    annotations: Annotations,
    path: files.PathLike,
) -> list[str]:
    if not len(best):
        return []
    true_ends = [query.windows[0][1] for query in annotations.queries]
    ours = np.quantile(best[:, 1], 0.9)
    theirs = np.quantile(true_ends, 0.9)
    doubt = units.doubt_about(best[:, 1], durations)
    are_far_apart = not theirs / 10 <= ours <= theirs * 10 and len(best) > len(true_ends) / 2
    if are_far_apart and not doubt:  # Nothing tells which file is wrong.
        return [
            f"Warning: the times of one file may not be seconds. Nine in ten moments end by {ours:.4g} in {path}, and "
            f"by {theirs:.4g} in {annotations.path}. Give {argument('prediction_unit', 'UNIT')} for the predictions, "
            f"or {argument('unit', 'UNIT')} for the annotations."
        ]
    if not doubt or unit.name == "seconds" or (unit.name and not doubt.certain):
        return []
    sign = f"{doubt.sign}. They may be in {doubt.likely}"
    return [
        f"Warning: the predicted times may not be {unit.name or 'seconds'}: {sign}. Give "
        f"{argument('prediction_unit', 'UNIT')}."
    ]


def _with_parts_of_map(account: Account, annotations: Annotations, spans: Ranked, rules: metrics.Rules) -> Account:
    """Its means by threshold and by length. As in QVHighlights' scorer, nothing is clipped."""
    truths = [annotations.unclipped.get(query.qid, query.windows) for query in annotations.queries]
    unclipped = metrics.Rules(inclusive=rules.inclusive, clip=False)
    by_length = {}
    for name, (shortest, longest) in metrics.LENGTHS.items():
        band = [[(start, end) for start, end in own if shortest < round(end - start, 9) <= longest] for own in truths]
        if kept := list(filter(None, band)):
            own = spans[list(map(bool, band))]
            recalls = metrics.score_queries(own[..., :2], kept, np.full(len(own), np.nan), unclipped)
            by_length[name] = {"n": len(kept), "mAP": float(metrics.average_precision(own, kept).mean())}
            by_length[name] |= {metric: float(recalls[metric].mean()) for metric in ("R@1,IoU=0.5", "R@1,IoU=0.7")}
    at = zip(metrics.AP_THRESHOLDS, metrics.average_precision(spans, truths).T, strict=True)
    return account._replace(by_length=by_length, mAP_by_threshold={str(key): float(ap.mean()) for key, ap in at})
