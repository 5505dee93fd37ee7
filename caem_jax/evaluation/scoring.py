"""Scores files of predictions against annotations, with intervals and paired differences."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caem_jax import files, metrics
from caem_jax.columns import aligned
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.annotations import Annotations
from caem_jax.readers.matching import match
from caem_jax.readers.predictions import read_predictions


def score_file(
    annotations: Annotations, path: files.PathLike, *, inclusive: bool = False, clip: bool = True
) -> tuple[metrics.PerQuery, dict[str, Any]]:
    """Every query's scores, and an account of how the predictions were matched."""
    queries, depth = annotations.queries, max(metrics.RANKS)
    if not queries[0].windows:
        raise CaemError(f"{annotations.path} has no true times, so nothing can be scored. Give a labelled split.")
    matching = match(annotations, read_predictions(path), path)
    spans, missing, unsorted = np.full((len(queries), depth, 2), np.nan), 0, 0
    for row, query in enumerate(queries):
        if (prediction := matching.by_qid.get(query.qid)) is None or not prediction.spans:
            missing += 1
            continue
        spans[row, : min(len(prediction.spans), depth)] = [span[:2] for span in prediction.spans[:depth]]
        unsorted += any(earlier[2] < later[2] for earlier, later in itertools.pairwise(prediction.spans))
    durations = np.array([query.duration for query in queries])
    scores = metrics.score_queries(
        spans, [query.windows for query in queries], durations, inclusive=inclusive, clip=clip
    )
    notes = []
    if unsorted:
        notes.append(f"{unsorted:,} predictions are not listed by falling score; the listed order is the ranking.")
    if np.nanmax(spans, initial=0) <= 1 < np.median([query.windows[0][1] for query in queries]):
        notes.append("No predicted time is above 1. Times must be seconds, not fractions of the video.")
    account = {
        "predictions": str(path),
        "matched_by": matching.method,
        "missing": missing,
        "unused": matching.unused,
        "notes": notes,
    }
    return scores, account


def score_report(
    annotations: Annotations, paths: Sequence[files.PathLike], *, inclusive: bool = False, clip: bool = True
) -> dict[str, Any]:
    """The first file's scores. A second file adds "second", and "difference" (first - second)."""
    videos = [query.video for query in annotations.queries]

    def with_intervals(scores: metrics.PerQuery) -> dict[str, Any]:
        return metrics.summarise(scores) | {"interval": metrics.bootstrap(scores, videos)}

    (first, account), *others = (score_file(annotations, path, inclusive=inclusive, clip=clip) for path in paths)
    report = with_intervals(first) | account
    report |= {
        "annotations": str(annotations.path),
        "videos": len(set(videos)),
        "clipped": len(annotations.clipped),
        "dropped": [str(row) for row in annotations.dropped],
        "conventions": metrics.conventions(inclusive, clip)
        | {"interval": f"95%, from {metrics.RESAMPLES:,} resamples of videos"},
    }
    if unknown := sorted({query.video for query in annotations.queries if math.isnan(query.duration)}):
        report["notes"].append(
            f"No duration is known for {some_of(unknown, 3)}, so ends are not clipped and dR is left out. "
            "Give --durations."
        )
    for second, account in others:
        report |= {
            "second": with_intervals(second) | account,
            "difference": with_intervals(metrics.paired_difference(first, second)),
        }
    return report


def describe_scores(report: dict[str, Any]) -> str:
    columns = {"score": report}
    if "second" in report:
        columns = {"first": report, "second": report["second"], "first - second": report["difference"]}
    rows = [["metric", *(title for name in columns for title in (name, "95% interval"))]]
    for metric in report["interval"]:
        cells = (
            (f"{scores[metric]:.2f}", "[{:.2f}, {:.2f}]".format(*scores["interval"][metric]))
            for scores in columns.values()
        )
        rows.append([metric, *itertools.chain.from_iterable(cells)])
    lines = [
        aligned(rows),
        "",
        f"n = {report['n']:,} queries of {report['videos']:,} videos; "
        f"{report['clipped']:,} clipped, {len(report['dropped']):,} dropped",
    ]
    if report["dropped"]:
        lines.append(f"Dropped: {some_of(report['dropped'])}")
    for account in (scores for scores in columns.values() if "matched_by" in scores):
        lines.append("{predictions}: matched by {matched_by}; {missing:,} missing, {unused:,} unused".format(**account))
        lines += account["notes"]
    return "\n".join([*lines, "Conventions:", *(f"  {name}: {rule}" for name, rule in report["conventions"].items())])
