"""The one reader of predictions, and the lines in which we write ours."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import advice, answers, known, layouts, selection, times
from caem_jax.readers.annotations import Query
from caem_jax.readers.fields import BadValue, identifier, is_blank, names_by_role, plain_name
from caem_jax.readers.layouts import Window
from caem_jax.readers.selection import Record, Selection, Values
from caem_jax.readers.text import read_text
from caem_jax.readers.units import Unit

ROLES = ("rows", "video", "query", "qid", "start", "end", "predicted", "score", "rank", "fps")
UNIT_FLAG = "--prediction_unit={}"

_PREDICTED = re.compile(r"pred(?!ica)(ict(ed|ion)?)?(s$)?")
_NOT_A_SPAN = re.compile(r"score|saliency|iou|conf|prob|logit|label|class|count|error|correct|status|path|id$")
_TRUTH = re.compile(r"^(gt|true|truth|groundtruth|gold|target|label|ref|relevantwindows)|(gt|true|truth)$")
_TEXTS = ("response", "modelresponse", "output", "modeloutput", "generatedtext", "completion", "modelanswer", "answer")

Span = tuple[float, float, float]
Source = dict[str, str]  # the fields of one place where a file may hold its predictions


class Prediction(NamedTuple):
    place: str
    qid: str | int | None
    video: str | None
    sentence: str | None
    spans: list[tuple[float, float, float]]  # start, end and score (NaN if none), in the file's order


def prediction_lines(
    queries: Sequence[Query],
    ranked: Float[np.ndarray, "queries ranks 3"],
    presence: Float[np.ndarray, " queries"] | None = None,
) -> list[dict[str, Any]]:
    return [
        {
            "qid": q.qid,
            "vid": q.video,
            "query": q.sentence,
            "pred_relevant_windows": top[~np.isnan(top[:, 0])].tolist(),
        }
        | ({} if presence is None else {"presence": float(presence[row])})
        for row, (q, top) in enumerate(zip(queries, ranked, strict=True))
    ]


def truth_lines(queries: Sequence[Query]) -> list[dict[str, Any]]:
    return [
        {"qid": q.qid, "vid": q.video, "query": q.sentence, "duration": q.duration}
        | ({"relevant_windows": q.windows} if q.windows else {})
        for q in queries
    ]


@dataclasses.dataclass(frozen=True)
class PredictionFile:
    predictions: list[Prediction]  # with times in seconds, or in shares of the video if `unit` is relative
    unit: Unit
    hints: list[int | Window] | None  # each one's number among its video's queries, or its query's true moment
    unreadable: list[str]  # answers in free text that hold no span
    source: Source  # where the spans were read from
    others: list[Source]  # where else the file has spans, if `source` is not named as a prediction
    notes: list[str]


def read_predictions(path: files.PathLike) -> list[Prediction]:
    """The predictions in a file of any layout of docs/data.md."""
    return read_prediction_file(path).predictions


def read_prediction_file(
    path: files.PathLike, *, fields: str = "", unit: str = "", encoding: str = "", videos: Collection[str] = ()
) -> PredictionFile:
    """The options are as for annotations. `videos` tells a video "clip-1" from the second query of "clip"."""
    path = files.absolute(path)
    given = selection.parse_fields(fields, ROLES)
    file = read_text(path, encoding)
    document = layouts.open_document(file, given, ("pred_start", "pred_end", "pred", "prediction", *_TEXTS))
    layouts.require_rows(document)
    results = document.root.get("results") if isinstance(document.root, dict) else None
    by_video = isinstance(results, dict) and any(key in videos for key in results)
    candidates = [layout for layout in known.PREDICTIONS if not (by_video and layout is known.BY_NUMBER)]
    found = selection.recognise(document, candidates, given, _spell, (_has_an_answer,))
    if found is None:
        problem = "no predictions were found. Check that this file holds predictions, not annotations."
        raise advice.unknown_layout(document, problem, of_predictions=True)
    records = found.records()
    others: list[Source] = []
    source: Source = {role: found.paths[role] for role in ("predicted", "start", "end") if role in found.paths}
    if not source:
        source, others = _choose_source(found, records, Unit.parse(unit))
        if not _PREDICTED.search(plain_name("".join(source.values()))):
            selection.refuse_rivals(found, records, ("start", "end"), advice.prediction_fields_flag)
        if not all(source.items() <= record.names.items() for record in records):
            found = Selection(document, found.layout, given | source, _spell)
            records = found.records()
    if problem := layouts.lacking_paths(given, records):
        raise advice.unknown_layout(document, problem, of_predictions=True)

    clock = times.Clock(found, records, Unit.parse(unit), UNIT_FLAG)
    predictions = []
    unreadable = []
    several = 0
    for record in records:
        with layouts.at(path, place := found.place(record.node)):
            values = record.values
            spans = _spans(record, clock)
            video = values.get("video")
            sentence = values.get("query")
            video = None if video is None else identifier(video, "video id")
            sentence = None if sentence is None else layouts.sentence(sentence)
            predictions.append(Prediction(place, layouts.query_id(values.get("qid")), video, sentence, spans))
        answer = _text_of(values.get("predicted"))
        if answer is not None:
            unreadable += [] if spans else [answer]
            several += len(spans) > 1
    notes = [f"{several:,} answers state several spans, and the first is taken as the best."] if several else []
    notes += [f"{file.path.name}: {note}" for note in file.notes]
    hints = [_hint(record.values["hint"]) for record in records] if "hint" in records[0].values else None
    if hints is None:
        predictions = _merge_ranks(predictions, records)
    return PredictionFile(predictions, clock.unit, hints, unreadable, source, others, notes)


def _hint(value: int | str) -> int | Window:
    if isinstance(value, int):
        return value
    return next(iter(answers.spans_in_text(value, Unit(""))), (math.nan, math.nan))


@functools.lru_cache(maxsize=256)
def _sources(names: tuple[str, ...]) -> tuple[list[Source], list[Source]]:
    """The places whose names say that they are predictions, and those that may be. Neither is named as the truth."""
    names = tuple(name for name in names if not _TRUTH.search(plain_name(name)))
    plain = {name: plain_name(name) for name in names}
    marked = {name: _PREDICTED.sub("", plain[name]) for name in names if _PREDICTED.search(plain[name])}
    said: list[Source] = []
    edges = names_by_role(tuple(marked.values()))
    if edges.keys() >= {"start", "end"}:
        originals = {rest: name for name, rest in marked.items()}
        said.append({role: originals[edges[role]] for role in ("start", "end")})
    used = {name for source in said for name in source.values()}
    said += [{"predicted": name} for name, rest in marked.items() if name not in used and not _NOT_A_SPAN.search(rest)]
    usual = names_by_role(tuple(name for name in names if name not in marked))
    possible = [{role: usual[role] for role in ("start", "end")}] if usual.keys() >= {"start", "end"} else []
    possible += [{"predicted": usual["windows"]}] if "windows" in usual else []
    possible += [{"predicted": name} for text in _TEXTS for name in names if plain[name] == text]
    ours = [source for source in said if plain.get(source.get("predicted", "")) == "predrelevantwindows"]
    return ours or said, possible


@functools.lru_cache(maxsize=256)
def _spell(names: tuple[str, ...]) -> Mapping[str, str]:
    spelt = {role: name for role, name in names_by_role(names).items() if role not in (*selection.TIMES, "duration")}
    said, possible = _sources(names)
    return spelt | next(iter(said + possible), {})


def _has_an_answer(values: Values) -> bool:
    answer = values.get("predicted")
    entries = answer if isinstance(answer, list) else [answer]
    holds_rows = any(
        isinstance(e, dict) and names_by_role(tuple(e)).keys() & {"video", "query", "qid"} for e in entries
    )
    return ("predicted" in values and not holds_rows) or values.keys() >= {"start", "end"}


def _text_of(value: Any) -> str | None:
    """An answer in free text, which some harnesses wrap in lists."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else None


def _choose_source(found: Selection, records: Sequence[Record], unit: Unit) -> tuple[Source, list[Source]]:
    """Where the predictions are, and where else they could be. Rival places must agree on the best span."""
    rows = [record.node.value for record in records if isinstance(record.node.value, dict)]
    said, possible = _sources(tuple(dict.fromkeys(name for row in rows for name in row)))
    if not said:
        taken = {*possible[0].values(), *records[0].names.values(), names_by_role(tuple(rows[0])).get("duration")}
        rest = [{path: value for path, value in advice.leaves(row).items() if path not in taken} for row in rows[:5]]
        rest = [{path: value for path, value in row.items() if not _TRUTH.search(plain_name(path))} for row in rest]
        guess = {"predicted" if role == "windows" else role: path for role, path in advice.guess_times(rest).items()}
        texts = [path for path, value in rest[0].items() if isinstance(value, str) and " " in value]
        others = [*possible[1:], guess, *({"predicted": p} for p in texts if answers.spans_in_text(rest[0][p], unit))]
        return possible[0], [other for index, other in enumerate(others) if other and other not in others[:index]]
    numeric = [s for s in said if not any(_text_of(row.get(s.get("predicted"))) for row in rows)] or said
    if len(numeric) == 1:
        return numeric[0], []
    readings = []
    for source in numeric:
        trial = Selection(found.document, found.layout, {**found.given} | source, _spell)
        rival = trial.records()
        clock = times.Clock(trial, rival, unit, UNIT_FLAG)
        try:
            readings.append((source, [_spans(record, clock) for record in rival]))
        except BadValue:
            continue  # Whatever it holds, it is not spans.
    readings = [reading for reading in readings if any(reading[1])] or [(numeric[0], [])]
    if len({tuple(spans[0][:2] if spans else None for spans in each) for _, each in readings}) > 1:
        raise rival_sources(found.document.path, [source for source, _ in readings], "they differ")
    return max(readings, key=lambda reading: sum(map(len, reading[1])))[0], []


def rival_sources(path: files.PathLike, sources: Sequence[Source], reason: str) -> CaemError:
    names = " and ".join("/".join(map(quoted, source.values())) for source in sources)
    choice = ",".join(f"{role}={name}" for role, name in sources[-1].items())
    return CaemError(
        f"{path}: {names} could each be the prediction, and {reason}. "
        f"Choose one, as in {advice.prediction_fields_flag(choice)}."
    )


def _spans(record: Record, clock: times.Clock) -> list[Span]:
    values = record.values
    if "start" in values or "end" in values:
        spans = clock.spans(record, "start", times.paired(values))
    elif not isinstance(record.node.value, dict) and "predicted" not in values:
        raise BadValue(f"expected a prediction, not {quoted(record.node.value)}")
    elif is_blank(answer := values.get("predicted")):
        return []
    else:
        text = _text_of(answer)
        spans = clock.spans(record, "predicted", answer if text is None else text)
    scores = values["score"] if isinstance(values.get("score"), list) else [values.get("score")]
    scores = scores if len(scores) == len(spans) else [None] * len(spans)
    return [(start, end, _score([*rest, score])) for (start, end, rest), score in zip(spans, scores, strict=True)]


def _merge_ranks(predictions: list[Prediction], records: Sequence[Record]) -> list[Prediction]:
    """A table ranks several spans for a query by repeating the query with a rank, or its id with a score."""
    ranked = all("rank" in record.values for record in records)
    scored = all("score" in r.values and p.qid is not None for r, p in zip(records, predictions, strict=True))
    if not (ranked or scored) or any(len(p.spans) > 1 for p in predictions):
        return predictions
    groups: list[dict[float, Prediction]] = []
    latest: dict[Any, dict[float, Prediction]] = {}
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        key = (prediction.qid, prediction.video, prediction.sentence)
        rank = _score([record.values["rank"]]) if ranked else index
        if key not in latest or rank in latest[key]:  # A rank that comes again starts a repeated sentence.
            latest[key] = {}
            groups.append(latest[key])
        latest[key][rank] = prediction
    merged = []
    for group in groups:
        spans = [span for rank in sorted(group) for span in group[rank].spans]
        spans = spans if ranked else sorted(spans, key=lambda span: -span[2])
        merged.append(next(iter(group.values()))._replace(spans=spans))
    return merged


def _score(rest: list[Any]) -> float:
    try:
        return float(rest[0].replace(",", ".") if isinstance(rest[0], str) else rest[0])
    except (IndexError, TypeError, ValueError, OverflowError):
        return float("nan")
