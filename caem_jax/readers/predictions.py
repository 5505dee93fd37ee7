"""The one reader of predictions, and the lines in which we write ours."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, argument, quoted
from caem_jax.readers import advice, answers, known, layouts, selection, times
from caem_jax.readers.annotations import Query
from caem_jax.readers.fields import BadValue, identifier, is_blank, names_by_role, plain_name, plain_number
from caem_jax.readers.layouts import Window
from caem_jax.readers.selection import FileKind, Record, Selection, Values
from caem_jax.readers.text import read_text
from caem_jax.readers.units import Unit

ROLES = ("rows", "video", "query", "qid", "start", "end", "predicted", "score", "rank", "fps", "presence", "saliency")

_PREDICTED = re.compile(r"pred(?!ica)(ict(ed|ion)?)?(s$)?")
_NOT_A_SPAN = re.compile(r"score|saliency|iou|conf|prob|logit|label|class|count|error|correct|status|path|id$")
_TRUTH = re.compile(r"^(gt|true|truth|groundtruth|gold|target|label|ref|relevantwindows)|(gt|true|truth)$")
_TEXTS = ("response", "modelresponse", "output", "modeloutput", "generatedtext", "completion", "modelanswer", "answer")
# What a line may hold beside its spans, by role.
EXTRAS = {
    "presence": "presence",
    "saliency": "pred_saliency_scores",
    "videos": "span_videos",
    "ranked_videos": "ranked_videos",
}

Source = dict[str, str]  # the fields of one place where a file may hold its predictions


class Prediction(NamedTuple):
    place: str
    qid: str | int | None
    video: str | None
    sentence: str | None
    spans: list[tuple[float, float, float]]  # start, end and score (NaN if none), in the file's order
    presence: float = math.nan
    saliency: Sequence[float] = ()  # one score for each clip
    videos: Sequence[str] = ()  # each span's, where they range over a corpus
    ranked_videos: Sequence[str] = ()  # where videos have a ranking of their own


def truth_lines(queries: Sequence[Query]) -> list[dict[str, Any]]:
    lines = []
    for query in queries:
        line: dict[str, Any] = {"qid": query.qid, "vid": query.video, "query": query.sentence}
        line["duration"] = query.duration
        if query.windows or query.absent:
            line["relevant_windows"] = query.windows
        if query.saliency:
            line["relevant_clip_ids"], line["saliency_scores"] = zip(*query.saliency, strict=True)
        lines.append(line | ({"absent_set": query.absent} if query.absent else {}))
    return lines


@dataclasses.dataclass(frozen=True)
class PredictionFile:
    predictions: list[Prediction]  # with times in seconds, or in shares of the video if `unit` is relative
    unit: Unit
    hints: list[int | Window] | None  # each one's number among its video's queries, or its query's true moment
    unreadable: list[str]  # answers in free text that hold no span
    source: Source  # where the spans were read from
    others: list[Source]  # where else the file has spans, if `source` is not named as a prediction
    notes: list[str]
    is_search: bool  # whether each sentence was put to many videos, so that order tells nothing


def read_predictions(path: files.PathLike) -> list[Prediction]:
    """The predictions in a file of any layout of docs/data.md."""
    return read_prediction_file(path).predictions


def read_prediction_file(
    path: files.PathLike,
    *,
    fields: str = "",
    unit: str = "",
    encoding: str = "",
    videos: Collection[str] = (),
    corpus: bool = False,
) -> PredictionFile:
    """The options are as for annotations. `videos` tells a video "clip-1" from the second query of "clip".

    With `corpus`, a row's video is part of its answer, and the rows of one query are one ranking.
    """
    path = files.absolute(path)
    given = selection.parse_fields(fields, ROLES)
    file = read_text(path, encoding)
    document = layouts.open_document(file, given, ("pred_start", "pred_end", "pred", "prediction", *_TEXTS))
    results = document.root.get("results") if isinstance(document.root, dict) else None
    by_video = isinstance(results, dict) and any(key in videos for key in results)
    candidates = [layout for layout in known.PREDICTIONS if not (by_video and layout is known.BY_NUMBER)]
    candidates = [known.TVR["VCMR"], known.TVR["VR"], *candidates] if corpus else candidates
    kind = FileKind(candidates, (_has_an_answer,), _spell, "prediction_")
    problem = "no predictions were found. Check that this file holds predictions, not annotations."
    found = layouts.find_layout(document, kind, given, problem)
    others: list[Source] = []
    source: Source = {role: found.paths[role] for role in ("predicted", "start", "end") if role in found.paths}
    if not source and any(record.values.keys() & {"predicted", "start"} for record in found.records):
        source, others = _choose_source(found, Unit.parse(unit))
        if not _PREDICTED.search(plain_name("".join(source.values()))):
            selection.refuse_rivals(found, ("start", "end"))
        if not all(source.items() <= record.names.items() for record in found.records):
            found = Selection(document, found.layout, given | source, kind)

    records = found.records
    clock = times.TimeReader(found, Unit.parse(unit))
    numbers = records[0].values.get("numbers")
    names = {str(number): name for name, number in numbers.items()} if isinstance(numbers, dict) else {}
    predictions = found.read(lambda record: _prediction(record, clock, names, corpus))
    texts = [_text_of(record.values.get("predicted")) for record in records]
    in_text = [(text, each.spans) for text, each in zip(texts, predictions, strict=True) if text is not None]
    unreadable = [text for text, spans in in_text if not spans]
    several = sum(len(spans) > 1 for _, spans in in_text)
    notes = [f"{several:,} answers state several spans, and the first is taken as the best."] if several else []
    notes += [f"{file.path.name}: {note}" for note in file.notes]
    hints = [_hint(record.values["hint"]) for record in records] if "hint" in records[0].values else None
    is_search = found.layout is known.SEARCH or any(prediction.videos for prediction in predictions)
    if corpus and not is_search:
        raise CaemError(
            f"{path} names no video for its spans, which {argument('corpus', True)} needs. See docs/data.md for the "
            "layouts."
        )
    if hints is None:
        predictions = _merge_ranks(predictions, records, is_search)
    if any(record.values.get("presence") not in (None, "") for record in records):
        for each in predictions:
            if each.spans and math.isnan(each.presence):  # Without a span, a query is rejected anyway.
                raise CaemError(f"{path}, {each.place}: the presence is missing or NaN. {_presence_remedy()}.")
    if corpus and found.layout is known.TVR["VCMR"]:
        of_videos = Selection(document, known.TVR["VR"], {}, kind)
        qids = of_videos.read(lambda record: layouts.query_id(record.values.get("qid")))
        videos_of = of_videos.read(lambda record: _video_names(record.values["videos"], names))
        rankings = dict(zip(qids, videos_of, strict=True))
        predictions = [each._replace(ranked_videos=rankings.get(each.qid, ())) for each in predictions]
    return PredictionFile(predictions, clock.unit, hints, unreadable, source, others, notes, is_search)


def _prediction(record: Record, clock: times.TimeReader, names: Mapping[str, str], corpus: bool) -> Prediction:
    """`names` are those of videos that the file calls by a number."""
    values = record.values
    scored = _spans(record, clock)
    if any(score is not None and math.isnan(score) for start, end, score in scored if start or end):
        raise BadValue("a span's score is NaN. Give it a number, or no score")
    spans = [(start, end, math.nan if score is None else score) for start, end, score in scored]
    video = values.get("video")
    videos = values.get("videos") or _videos_within(values.get("predicted"))
    if isinstance(video, list) or (corpus and video is not None):
        videos = videos or (video if isinstance(video, list) else [video] * len(spans))
        video = None
    videos = _video_names(videos, names)
    if videos and len(videos) != len(spans):
        raise BadValue(f"it has {len(spans)} spans in {len(videos)} videos. Give each span its times and its video")
    sentence = values.get("query")
    presence = _number(values.get("presence"))
    if not (0 <= round(presence, 4) <= 1 or is_blank(values.get("presence"))):
        raise BadValue(f"the presence is {quoted(values['presence'])}. {_presence_remedy()}")
    rated = values.get("saliency")
    saliency = [] if is_blank(rated) else [_number(each) for each in (rated if isinstance(rated, list) else [rated])]
    if not all(map(math.isfinite, saliency)):
        raise BadValue(
            f"the saliency is {quoted(rated)}. Give a list with one finite number for each clip, "
            f"or leave it unread with {argument('prediction_fields', 'saliency=')}"
        )
    return Prediction(
        record.place,
        layouts.query_id(values.get("qid")),
        None if video is None else identifier(video, "video id"),
        None if sentence is None else layouts.sentence(sentence),
        spans,
        presence,
        saliency,
        videos,
        _video_names(values.get("ranked_videos") or [], names),
    )


def _videos_within(answer: Any) -> list[Any]:
    """Those of spans that are objects with a video."""
    entries = [entry for entry in answer if isinstance(entry, dict)] if isinstance(answer, list) else []
    return [entry[name] for entry in entries if (name := names_by_role(tuple(entry)).get("video"))]


def _video_names(videos: Any, names: Mapping[str, str]) -> list[str]:
    if not isinstance(videos, list):
        raise BadValue(f"{quoted(videos)} is not a list of videos. Write [video, ...]")
    return [names.get(str(video)) or identifier(video, "video id") for video in videos]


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
    extras = {role: name for role, usual in EXTRAS.items() for name in names if plain_name(name) == plain_name(usual)}
    return spelt | extras | next(iter(said + possible), {})


def _has_an_answer(values: Values) -> bool:
    answer = values.get("predicted")
    entries = answer if isinstance(answer, list) else [answer]
    # Under a query, a span's video is part of the answer. Anywhere else it marks a row.
    of_a_row = {"query", "qid"} if values.keys() & {"query", "qid"} else {"query", "qid", "video"}
    holds_rows = any(isinstance(e, dict) and names_by_role(tuple(e)).keys() & of_a_row for e in entries)
    return ("predicted" in values and not holds_rows) or values.keys() >= {"start", "end"} or "saliency" in values


def _text_of(value: Any) -> str | None:
    """An answer in free text, which some harnesses wrap in lists."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else None


def _choose_source(found: Selection, unit: Unit) -> tuple[Source, list[Source]]:
    """Where the predictions are, and where else they could be. Rival places must agree on the best span."""
    rows = [record.row for record in found.records if isinstance(record.row, dict)]
    said, possible = _sources(tuple(dict.fromkeys(name for row in rows for name in row)))
    if not said:
        duration = names_by_role(tuple(rows[0])).get("duration")
        taken = {*possible[0].values(), *found.records[0].names.values(), duration}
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
        trial = Selection(found.document, found.layout, {**found.given} | source, found.kind)
        clock = times.TimeReader(trial, unit)
        with contextlib.suppress(BadValue):  # Whatever it holds, it is not spans.
            readings.append((source, [_spans(record, clock) for record in trial.records]))
    readings = [reading for reading in readings if any(reading[1])] or [(numeric[0], [])]
    if len({tuple(spans[0][:2] if spans else None for spans in each) for _, each in readings}) > 1:
        raise rival_sources(found.document.path, [source for source, _ in readings], "they differ")
    return max(readings, key=lambda reading: sum(map(len, reading[1])))[0], []


def rival_sources(path: files.PathLike, sources: Sequence[Source], reason: str) -> CaemError:
    names = " and ".join("/".join(map(quoted, source.values())) for source in sources)
    choice = ",".join(f"{role}={name}" for role, name in sources[-1].items())
    return CaemError(
        f"{path}: {names} could each be the prediction, and {reason}. "
        f"Choose one, as in {argument('prediction_fields', choice)}."
    )


def _spans(record: Record, clock: times.TimeReader) -> list[tuple[float, float, float | None]]:
    """Each one's start, end and score, which is None if it has none."""
    values = record.values
    if "start" in values or "end" in values:
        spans = clock.spans(record, "start", times.paired_ends(values), blanks=True)
    elif not isinstance(record.row, dict) and "predicted" not in values:
        raise BadValue(f"expected a prediction, not {quoted(record.row)}")
    elif is_blank(answer := values.get("predicted")):
        return []
    else:
        text = _text_of(answer)
        spans = clock.spans(record, "predicted", answer if text is None else text, blanks=True)
    scores = values["score"] if isinstance(values.get("score"), list) else [values.get("score")]
    scores = scores if len(scores) == len(spans) else [None] * len(spans)
    pairs = zip(spans, scores, strict=True)
    return _without_blanks([(start, end, plain_number([*rest, score][0])) for (start, end, rest), score in pairs])


def _without_blanks(spans: list[tuple[float, float, Any]]) -> list[tuple[float, float, Any]]:
    """A blank span before others keeps its rank, as one that can hit nothing."""
    while spans and math.isnan(spans[-1][0]):
        spans.pop()
    return [(0.0, 0.0, span[2]) if math.isnan(span[0]) else span for span in spans]


def _merge_ranks(predictions: list[Prediction], records: Sequence[Record], is_search: bool) -> list[Prediction]:
    """A table ranks several spans for a query by repeating the query with a rank, or its id with a score."""
    ranked = all("rank" in record.values for record in records)
    scored = all("score" in r.values and p.qid is not None for r, p in zip(records, predictions, strict=True))
    is_search = is_search and any(p.qid is not None or p.sentence for p in predictions)
    if not is_search and (not (ranked or scored) or any(len(p.spans) > 1 for p in predictions)):
        return predictions
    groups: list[dict[float, Prediction]] = []
    latest: dict[Any, dict[float, Prediction]] = {}
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        key = (prediction.qid, prediction.video, prediction.sentence)
        rank = _number(record.values["rank"]) if ranked else index
        if key not in latest or rank in latest[key]:  # A rank that comes again starts a repeated sentence.
            latest[key] = {}
            groups.append(latest[key])
        blank = (math.nan, math.nan, _number(record.values.get("score")))
        latest[key][rank] = prediction if prediction.spans or is_search else prediction._replace(spans=[blank])
    merged = [joined([group[rank] for rank in sorted(group)], by_score=not ranked) for group in groups]
    return [each._replace(spans=_without_blanks(each.spans)) for each in merged]


def joined(rows: Sequence[Prediction], by_score: bool = True) -> Prediction:
    """Several rows for one query, as one ranking."""
    if len(rows) == 1:
        return rows[0]
    found = list(dict.fromkeys(pair for row in rows for pair in itertools.zip_longest(row.spans, row.videos)))
    found = sorted(found, key=lambda pair: (math.isnan(pair[0][2]), -pair[0][2])) if by_score else found
    return rows[0]._replace(spans=[span for span, _ in found], videos=[video for _, video in found if video])


def _number(value: Any) -> float:
    return math.nan if (number := plain_number(value)) is None else number


def _presence_remedy() -> str:
    return (
        "Give every prediction a number from 0 to 1, not a percentage or a logit, "
        f"or leave all unread with {argument('prediction_fields', 'presence=')}"
    )
