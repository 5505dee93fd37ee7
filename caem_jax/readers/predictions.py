"""The one reader of predictions, and the lines in which we write ours."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields, layouts, table, text
from caem_jax.readers.annotations import Query
from caem_jax.readers.fields import BadValue


class Prediction(NamedTuple):
    place: str
    qid: str | int | None
    video: str | None
    sentence: str | None
    spans: list[tuple[float, float, float]]  # start, end and score (NaN if none), in the file's order


def prediction_lines(queries: Sequence[Query], ranked: Float[np.ndarray, "n k 3"]) -> list[dict[str, Any]]:
    return [
        {
            "qid": q.qid,
            "vid": q.video,
            "query": q.sentence,
            "pred_relevant_windows": top[~np.isnan(top[:, 0])].tolist(),
        }
        for q, top in zip(queries, ranked, strict=True)
    ]


def truth_lines(queries: Sequence[Query]) -> list[dict[str, Any]]:
    return [
        {"qid": q.qid, "vid": q.video, "query": q.sentence, "duration": q.duration}
        | ({"relevant_windows": q.windows} if q.windows else {})
        for q in queries
    ]


def read_predictions(path: files.PathLike) -> list[Prediction]:
    """Moment-DETR's JSON lines, {"results": {video: [...]}}, or a table with one span a row."""
    path = files.absolute(path)
    content = text.read_text(path)
    if not text.looks_like_json(content):
        records = table.read_table(path, content, ("start", "end"))
    elif (
        len(values := text.json_values(path, content)) == 1
        and isinstance(values[0][1], dict)
        and "results" in values[0][1]
    ):
        records = list(_by_video(path, values[0][1]["results"]))
    else:
        records = layouts.json_records(path, values)
    predictions = []
    for place, record in records:
        with layouts.at(path, place):
            video, sentence = record.get("video"), record.get("query")
            predictions.append(
                Prediction(
                    place,
                    layouts.query_id(record.get("qid")),
                    None if video is None else fields.identifier(video, "video id"),
                    None if sentence is None else layouts.sentence(sentence),
                    _spans(record),
                )
            )
    if not predictions:
        raise CaemError(f"{path} holds no predictions. See docs/formats.md for the layouts.")
    return predictions


def _by_video(path: files.Path, results: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(results, dict) or not all(isinstance(entries, list) for entries in results.values()):
        raise CaemError(f"{path}: 'results' must map each video to a list of predictions. See docs/formats.md.")
    for video, entries in results.items():
        for number, entry in enumerate(entries, 1):
            with layouts.at(path, place := f"video {quoted(video)}, item {number}"):
                record = fields.by_role(entry)
            yield (
                place,
                record | {"video": video, "predicted": record.get("predicted", record.get("windows"))},
            )


def _spans(record: dict[str, Any]) -> list[tuple[float, float, float]]:
    if record.get("predicted") is not None:
        spans = layouts.span_lists(record["predicted"])
    elif "start" in record and "end" in record:
        spans = (
            []
            if fields.is_blank(record["start"]) or fields.is_blank(record["end"])
            else [[record["start"], record["end"]]]
        )
    else:
        raise BadValue("there is no 'pred_relevant_windows'. Check that this file holds predictions, not annotations")
    return [(fields.seconds(span[0]), fields.seconds(span[1]), _score(span[2:])) for span in spans]


def _score(rest: list[Any]) -> float:
    try:
        return float(rest[0])
    except (IndexError, TypeError, ValueError, OverflowError):
        return float("nan")
