"""Scores files of predictions against annotations, with intervals, paired differences and a bias audit."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caem_jax import files, metrics
from caem_jax.data.splits import split_named
from caem_jax.errors import CaemError, aligned, argument, quoted, some_of
from caem_jax.evaluation.audit import Audit, describe_audit
from caem_jax.evaluation.run_metrics import as_json
from caem_jax.evaluation.scored_file import FileFormats, ScoredFile, score_predictions, with_absent
from caem_jax.readers.annotations import Annotations, Query, read_absent

Paths = files.PathLike | Sequence[files.PathLike]


def absolute_paths(paths: Paths) -> list[files.Path]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | os.PathLike) else [paths]
    if others := [path for path in listed if not isinstance(path, str | os.PathLike)]:
        raise CaemError(f"{quoted(others[0])} is not a path. Write the rows to a file of JSON lines, and give that.")
    return [files.absolute(path) for path in listed]


def only_split(annotations: Annotations, split: str) -> Annotations:
    """The rows whose split column names `split`, in any spelling."""
    names = {query.split for query in annotations.queries}
    chosen = {name for name in names if (split_named(name) or name) == (split_named(split) or split)}
    if not chosen:
        held = f"its splits are {some_of(sorted(names))}" if any(names) else "it has no split column"
        raise CaemError(f"{annotations.path} has no split {split!r}: {held}. Check {argument('split')}.")
    return dataclasses.replace(
        annotations,
        queries=[query for query in annotations.queries if query.split in chosen],
        clipped=[query for query in annotations.clipped if query.split in chosen],
        dropped=[row for row in annotations.dropped if row.query.split in chosen],
        absent=[query for query in annotations.absent if query.split in chosen],
        rows=[query for query in annotations.rows if query.split in chosen],
    )


def require_one_task(absent: object, corpus: bool) -> None:
    if absent and corpus:
        raise CaemError(
            f"A query is absent from one video, and {argument('corpus', True)} searches them all. Give "
            f"{argument('absent')} or {argument('corpus', True)}."
        )


def training_queries(train: Annotations) -> list[Query]:
    """The queries that give the prior: a file's train split if it names one, or else all of it."""
    if any(split_named(name) == "train" for name in {query.split for query in train.queries}):
        train = only_split(train, "train")
    require_positions(train)
    return train.queries


def require_positions(annotations: Annotations) -> None:
    if unknown := sorted({q.video for q in annotations.queries if math.isnan(q.duration) or not q.windows}):
        raise CaemError(
            f"{annotations.path} lacks the true times or the duration of {some_of(unknown, 3)}, and positions in a "
            f"video need both. Give a labelled file, and {argument('durations')} if it has none."
        )


def score_report(
    annotations: Annotations | files.PathLike,
    paths: Paths,
    *,
    inclusive: bool = False,
    clip: bool = True,
    ious: metrics.Numbers | None = None,
    ranks: metrics.Numbers | None = None,
    absent: Paths = (),
    reject_below: float | None = None,
    corpus: bool = False,
    against: Paths = (),
    train: files.PathLike | None = None,
    split: str = "",
    durations: Paths = (),
    fields: str = "",
    unit: str = "",
    prediction_fields: str = "",
    prediction_unit: str = "",
    encoding: str = "",
) -> dict[str, Any]:
    """Scores predictions against annotations, as `caem score --json` does.

    Args:
        annotations: The file of one split, in any layout of docs/data.md.
        paths: One file of predictions, or two to compare. With `against`, they are the seeds of the first system.
        inclusive: Whether an IoU equal to the threshold is a hit, as on QVHighlights.
        clip: Whether truth and predictions are clipped to the video, and unusable rows dropped.
        ious: The thresholds of R@k and dR@k, as in 0.1,0.3,0.5. The default is 0.3,0.5,0.7.
        ranks: The ranks k of R@k, as in 1,5,10. The default is 1,5.
        absent: Files of queries that are not in their video. Their predictions stand among the others.
        reject_below: The `presence` below which a query counts as rejected. The default is 0.5.
        corpus: Whether the system chose among all videos, so that a hit must also be in the right one.
        against: The files of a second system, one for each seed.
        train: The training annotations, which add the bias audit.
        split: Scores only the rows of this split, where the annotations have a split column.
        durations: Tables of videos' durations, for annotations that have none.
        fields: Where each value lies in the annotations, as in "video=vid_name,start=ts[0],end=ts[1]".
        unit: The unit of the annotations' times: "seconds", "ms", "percent", "fraction" or "frames:RATE".
        prediction_fields: As `fields`, for the predictions.
        prediction_unit: As `unit`, for the predictions.
        encoding: The encoding of the files that are not UTF, such as "windows-1250". The default is a guess.

    Returns:
        The first system's scores in percent, under keys such as "R@1,IoU=0.5", "mIoU" and "mAP", with their
        "interval" and "notes". A second system adds "second", and "difference" (first - second) with its "p_value".
        `train` adds "audit". docs/scoring.md lists every key.

    Raises:
        CaemError: If a file cannot be read, or its predictions cannot be matched with the queries.

    Example:
        print(caem_jax.score("test_ood.json", "mine.jsonl", train="train.json")["R@1,IoU=0.5"])
    """
    rules = metrics.USUAL.changed(ious, ranks, inclusive=inclusive, reject_below=reject_below, clip=clip, corpus=corpus)
    require_one_task(absent, corpus)
    if corpus and train is not None:
        raise CaemError(
            f"The bias audit is of positions within a given video. Give {argument('train')} or "
            f"{argument('corpus', True)}."
        )
    first = absolute_paths(paths)
    second = absolute_paths(against)
    if not first or (len(first) > 2 and not second):
        raise CaemError(
            f"score takes one file of predictions, or two to compare, not {len(first)}. Give a second system's seeds "
            f"with {argument('against')}, or use `report` for more systems."
        )
    if not second:
        first, second = first[:1], first[1:]
    formats = FileFormats(absolute_paths(durations), fields, unit, prediction_fields, prediction_unit, encoding)
    truth = annotations if isinstance(annotations, Annotations) else formats.annotations(annotations, clip)
    truth = only_split(truth, split) if split else truth
    truth = with_absent(truth, read_absent(absolute_paths(absent), encoding))
    videos = [query.video for query in truth.asked]
    audit = None
    if train is not None:
        require_positions(truth)
        audit = Audit(training_queries(formats.annotations(train)), truth.queries, rules)

    def scored(path: files.PathLike) -> ScoredFile:
        return score_predictions(truth, formats.predictions(path, truth, corpus), path, rules)

    systems = [[scored(path) for path in seeds] for seeds in (first, second) if seeds]
    report, *others = (_system(seeds, videos, audit) for seeds in systems)
    resampled = "videos and seeds" if max(map(len, systems)) > 1 else "videos"
    report |= {
        "annotations": str(truth.path),
        "videos": len({query.video for query in truth.queries}),
        "clipped": len(truth.clipped),
        "dropped": [str(row) for row in truth.dropped],
        "notes": _caveats(truth) + truth.notes + report["notes"],
        "conventions": rules.conventions() | {"interval": f"95%, from {metrics.RESAMPLES:,} resamples of {resampled}"},
    }
    if "mAP" in report:
        report["conventions"]["mAP"] = "QVHighlights': the first 10 spans by score, IoU at or above, nothing clipped"
    if "rejection" in report:
        report["absent"] = metrics.counted(systems[0][0].scores, "rejection")
        report["conventions"]["rejection"] = f"a query gets no span, or a presence below {rules.reject_below:g}"
    if audit:
        report["audit"] |= audit.context()
    for other in others:
        ours, theirs = ([seed.scores for seed in seeds] for seeds in systems)
        outcomes = metrics.bootstrap(ours, videos, theirs)
        report |= {"second": other, "difference": _flat(outcomes, report["n"]) | {"p_value": outcomes.p_values}}
    return report


def _flat(outcomes: metrics.Outcomes, count: int) -> dict[str, Any]:
    return {"n": count} | outcomes.means | {"interval": outcomes.intervals}


def _system(seeds: list[ScoredFile], videos: list[str], audit: Audit | None) -> dict[str, Any]:
    scores = [seed.scores for seed in seeds]
    result = _flat(metrics.bootstrap(scores, videos), len(seeds[0].spans))
    if len(seeds) == 1:
        result |= as_json(seeds[0].account)
    else:
        result |= {"seeds": [metrics.summarise(seed.scores) | as_json(seed.account) for seed in seeds], "notes": []}
    if audit:
        result["audit"] = audit.of(metrics.over_seeds(scores), np.array([seed.spans[:, 0, :2] for seed in seeds]))
    return result


def _caveats(annotations: Annotations) -> list[str]:
    notes = []
    if unknown := sorted({query.video for query in annotations.queries if math.isnan(query.duration)}):
        notes.append(
            f"No duration is known for {some_of(unknown, 3)}, so ends are not clipped and dR is left out. Give "
            f"{argument('durations')}, or name their column with duration=NAME in {argument('fields')}."
        )
    splits = sorted({query.split for query in annotations.queries})
    if len(splits) > 1:
        notes.append(f"The splits {some_of(splits)} are scored together. Choose one with {argument('split')}.")
    return notes


def _score_rows(columns: dict[str, dict[str, Any]]) -> list[list[str]]:
    p_values = list(columns.values())[-1].get("p_value")
    rows = [["metric", *(title for name in columns for title in (name, "95% interval")), *(["p"] if p_values else [])]]
    for metric in p_values or next(iter(columns.values()))["interval"]:
        cells = (
            (f"{scores[metric]:.2f}", "[{:.2f}, {:.2f}]".format(*scores["interval"][metric]))
            for scores in columns.values()
        )
        rows.append([metric, *itertools.chain.from_iterable(cells)])
        if p_values:
            rows[-1].append(metrics.p_text(p_values[metric]))
    return rows


def _account_lines(account: dict[str, Any]) -> list[str]:
    lines = ["{predictions}: matched by {matched_by}; {missing:,} missing, {unused:,} unused".format(**account)]
    if account["unused"]:
        lines.append(
            "  Predictions for other videos or sentences cost nothing. If the system chose the video, give "
            f"{argument('corpus', True)}."
        )
    if any(account["ties"].values()):
        ties = ", ".join(f"{count:,} at {threshold}" for threshold, count in account["ties"].items())
        lines.append(f"  Best spans whose IoU ties with a threshold: {ties}")
    if bands := account.get("by_length"):
        lines.append(
            "  mAP by length: " + ", ".join(f"{name} {b['mAP']:.2f} (n = {b['n']:,})" for name, b in bands.items())
        )
    return lines + account["notes"]


def describe_scores(report: dict[str, Any]) -> str:
    systems = {"first": report, "second": report["second"]} if "second" in report else {"score": report}
    lines = [
        aligned(_score_rows(systems | ({"first - second": report["difference"]} if "second" in report else {}))),
        "",
        f"n = {report['n']:,} queries of {report['videos']:,} videos; "
        f"{report['clipped']:,} clipped, {len(report['dropped']):,} dropped"
        + (f"; and {report['absent']:,} absent queries" if "absent" in report else ""),
    ]
    if report["dropped"]:
        lines.append(f"Dropped: {some_of(report['dropped'])}")
    for system in systems.values():
        lines += [line for account in system.get("seeds", [system]) for line in _account_lines(account)]
        lines += system["notes"] if "seeds" in system else []
    if "audit" in report:
        audits = {"predictions" if name == "score" else name: s | s["audit"] for name, s in systems.items()}
        lines += ["", describe_audit(report["audit"], audits), ""]
    return "\n".join([*lines, "Conventions:", *(f"  {name}: {rule}" for name, rule in report["conventions"].items())])
