"""Recognises an annotation file's layout from its content, and yields its rows as they stand."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caem_jax.errors import CaemError, argument, quoted, some_of
from caem_jax.readers import advice, documents, fields, known, selection, text, times, units
from caem_jax.readers.documents import Document
from caem_jax.readers.fields import BadValue, reading_argument
from caem_jax.readers.selection import FileKind, Record, Selection, Values
from caem_jax.readers.units import Unit

ROLES = ("rows", "video", "query", "start", "end", "windows", "duration", "qid", "split", "fps", "frames")
MAX_WORDS = 2_000
ABSENT = "annotations"  # the set of the absent queries that stand among the others
Window = tuple[float, float]
Ratings = tuple[tuple[int, tuple[float, ...]], ...]  # for each rated clip, its number and each rater's rating


class Row(NamedTuple):
    place: str
    qid: str | int | None
    video: str
    sentence: str
    duration: float | None
    windows: tuple[Window, ...]  # none if it is unlabelled, or if a time is blank
    split: str = ""
    saliency: Ratings | None = ()  # None where the row has ratings that cannot be read
    absent: str = ""  # for a query that is said to have no moment, the name of its set


class Reading(NamedTuple):
    rows: list[Row]  # with times in seconds, or in shares of the video if the unit is relative
    layout: str
    notes: list[str]


def open_document(file: text.TextFile, given: Mapping[str, str], columns: Sequence[str] = ()) -> Document:
    """`columns` are names that mark a table's header, beside the usual ones and those in the user's own fields."""
    paths = [value for value in given.values() if value and not value.startswith("@")]
    by_position = bool(paths) and all(re.fullmatch(r"\[\d+\]", value) for value in paths)
    marks = {*known.COLUMNS, *paths, *columns}

    def worth(names: tuple[str, ...]) -> tuple[int, int]:
        spelt = len(fields.names_by_role(names)) + sum(name in marks for name in names)
        return (spelt, 0) if spelt > 1 and not by_position else (0, len(names))

    return documents.read_document(file, worth, headed=not by_position)


def find_layout(document: Document, kind: FileKind, given: Mapping[str, str], problem: str) -> Selection:
    """`given` holds the user's own fields, by role. `problem` is what to say if no layout fits."""
    if not document.root:
        raise CaemError(f"{document.path} holds no rows. See docs/data.md for the layouts.")
    found = selection.recognise(document, kind, given)
    if found is None:
        raise advice.unknown_layout(document, problem, kind)
    held = {"rows"}.union(*(record.values for record in found.records))
    if lacking := [f"{role}={path}" for role, path in given.items() if path and role not in held]:
        raise advice.unknown_layout(document, f"no row has {' or '.join(lacking)}.", kind)
    return found


def _has_a_query(values: Values) -> bool:
    return "video" in values and ("query" in values or isinstance(values.get("queries"), list))


def _has_a_moment(values: Values) -> bool:
    return _has_a_query(values) and not values.keys().isdisjoint(("windows", "start", "end"))


def select(document: Document, given: Mapping[str, str]) -> Selection:
    """The layout of annotations, and where each row's values lie."""
    problem = "its rows do not have the fields that were given." if given else "its layout is not a known one."
    found = find_layout(document, FileKind(known.ANNOTATIONS, (_has_a_moment, _has_a_query)), given, problem)
    contested = ("video", "query", "start", "end") if document.table else ("start", "end", "windows")
    selection.refuse_rivals(found, contested)
    if not any(_has_a_moment(record.values) for record in found.records) and "windows" not in given:
        _refuse_unread_times(found)
    return found


def read_layout(file: text.TextFile, given: Mapping[str, str], unit: Unit) -> Reading:
    found = select(open_document(file, given), given)
    clock = times.TimeReader(found, unit)
    rows = [row for own in found.read(lambda record: rows_of(record, clock)) for row in own]
    rows, notes = _settle_durations(rows, found.records, clock.unit)
    if found.layout.note and "video" not in given:
        notes.insert(0, f"It is read as {found.layout.name}. {found.layout.note}")
    if unread := [row.place for row in rows if row.saliency is None]:
        notes.append(
            f"The saliency of {len(unread):,} rows is left out ({some_of(unread, 3)}). "
            "Give saliency_scores one list of ratings for each of relevant_clip_ids, which count from 0."
        )
    if all(row.sentence.isdecimal() for row in rows):
        remedy = found.argument("fields", "query=PATH")
        notes.append(f"Every query is a number. If the text lies elsewhere, give {remedy}.")
    return Reading(rows, found.layout.name, file.notes + notes)


def _refuse_unread_times(found: Selection) -> None:
    """A file whose times have names that we do not know must not pass for an unlabelled one."""
    rows = [
        {path: value for path, value in advice.leaves(row).items() if path not in names.values()}
        for _, row, _, names in found.records[:5]
    ]
    if guess := advice.guess_times(rows):
        paths = ",".join(f"{role}={path}" for role, path in ({**found.given} | guess).items())
        held = " and ".join(f"{path}={quoted(rows[0][path], 30)}" for path in guess.values())
        raise CaemError(
            f"{found.document.path}: no start and end were found, but its first row holds {held}. If that is the "
            f"moment, give {found.argument('fields', paths)}, with {argument('unit')} unless it is in seconds. If "
            "the file has no labels, give the field windows= with nothing after it."
        )


def rows_of(record: Record, clock: times.TimeReader) -> list[Row]:
    """One row, or one for each sentence where a record holds lists of sentences and of their moments."""
    values = record.values
    if not isinstance(record.row, dict | list):
        raise BadValue(f"expected a row with a video and a query, not {quoted(record.row)}")
    role = "start" if "start" in values or "end" in values else "windows"
    spans = times.paired_ends(values) if role == "start" else values.get("windows")
    duration = clock.duration(record)
    if duration is None and clock.unit.name == "frames" and not fields.is_blank(values.get("frames")):
        ((_, duration, _),) = clock.spans(record, "frames", [0, values["frames"]], offsets=(0, 0))
    video = fields.identifier(values.get("video"), "video id")
    split = str(values.get("split") or "")

    def windows(value: Any) -> tuple[Window, ...]:
        read = [] if fields.is_blank(value) else clock.spans(record, role, value)
        if any(rest for _, _, rest in read):
            raise BadValue(f"{quoted(value)} has more than a start and an end. Write [[start, end], ...]")
        if isinstance(value, str) and not read and not fields.is_blank(value):
            raise BadValue(f"{quoted(value)} is not a span. Write [start, end], or give start and end apart")
        return tuple((start, end) for start, end, _ in read)

    words = values["queries"] if isinstance(values.get("queries"), list) else values.get("query")
    if not isinstance(words, list):
        labels = windows(spans)
        # Ego4D has moments without a query. They are dropped and named, as a table's blank cell is.
        words = "" if words is None and "queries" not in values else words
        row = Row(record.place, query_id(values.get("qid")), video, sentence(words), duration, labels, split)
        return [row._replace(saliency=_ratings(record.row), absent=_absent_set(record, labels))]
    if spans is not None and (not isinstance(spans, list) or len(spans) != len(words)):
        raise BadValue(
            f"its {len(words)} sentences need as many timestamps. Give one for each, "
            f"or choose one text with {reading_argument('fields', 'query=PATH')}"
        )
    rows = []
    for number, (each, own) in enumerate(zip(words, spans or [None] * len(words), strict=True), 1):
        labels = windows(own)
        absent = ABSENT if spans and _is_empty(own) else ""
        rows.append(Row(f"sentence {number}", None, video, sentence(each), duration, labels, split, absent=absent))
    return rows


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value)) if isinstance(value, list) else fields.is_blank(value)


def _absent_set(record: Record, labels: tuple[Window, ...]) -> str:
    """A row has no moment if all its times are blank, or if its `relevant_windows` are [[0, 0]]."""
    stated = [record.values[role] for role in ("start", "end", "windows") if role in record.values]
    is_zero = record.names.get("windows") == "relevant_windows" and labels == ((0, 0),)
    if not (is_zero or (stated and _is_empty(stated))):
        return ""
    name = record.row.get("absent_set") if isinstance(record.row, dict) else None
    return name if name and isinstance(name, str) else ABSENT


def _ratings(row: Any) -> Ratings | None:
    """QVHighlights' `saliency_scores`, which has the ratings of each of its `relevant_clip_ids`."""
    if not isinstance(row, dict) or not row.get("relevant_clip_ids") or not row.get("saliency_scores"):
        return ()
    try:
        clips = np.array(row["relevant_clip_ids"], float)
        ratings = np.array(row["saliency_scores"], float)
    except (ValueError, TypeError, OverflowError):
        return None
    if clips.ndim != 1 or ratings.ndim > 2 or ratings.shape[:1] != clips.shape or not ratings.size:
        return None
    if not (np.isfinite(ratings).all() and (clips == clips.clip(0, text.MAX_ROWS).round()).all()):
        return None
    return tuple(zip(map(int, clips), map(tuple, ratings.reshape(len(clips), -1).tolist()), strict=True))


def _settle_durations(rows: list[Row], records: Sequence[Record], unit: Unit) -> tuple[list[Row], list[str]]:
    """A duration may be the moment's and not the video's, and may or may not share the unit of the times."""
    name = next((record.names["duration"] for record in records if "duration" in record.names), None)
    timed = np.array([(*row.windows[0], row.duration) for row in rows if row.windows and row.duration])
    if name is None or not len(timed) or unit.relative:
        return rows, []
    start, end, duration = timed.T
    time_names = (record.names[role] for record in records for role in ("start", "windows") if role in record.names)
    scale = unit.scale if unit.name else fields.scale_of(next(time_names, ""))
    has_unit = fields.plain_name(name).endswith(("sec", "secs", "seconds", "durations")) or fields.scale_of(name) != 1
    scales = [1.0] if has_unit or scale is None else [1.0, scale]
    if (start > 0.1).any() and any(np.allclose(end - start, duration * each, atol=0.02) for each in scales):
        note = f"{name!r} is the length of each moment, not of its video, so it is not used."
        return [row._replace(duration=None) for row in rows], [note]
    fitting = [each for each in scales if np.quantile(end / (duration * each), 0.9) <= units.FAR_PAST]
    chosen = min(fitting, default=1.0)
    if chosen == 1:
        return rows, []
    rows = [row._replace(duration=row.duration and round(row.duration * chosen, 9)) for row in rows]
    return rows, [f"{name!r} is read in the unit of the times, since that fits the moments best."]


def sentence(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue(f"the query is {'missing' if value is None else quoted(value)}. Give it as text")
    words = value.encode(errors="replace").decode().split(maxsplit=MAX_WORDS)
    if len(words) > MAX_WORDS:
        raise BadValue(f"the query has more than the limit of {MAX_WORDS:,} words. Shorten it")
    return " ".join(words)


def query_id(value: Any) -> str | int | None:
    if value is None or value == "":
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else fields.identifier(value, "query id")
