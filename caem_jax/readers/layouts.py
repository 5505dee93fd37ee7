"""Recognises an annotation file's layout from its content, and yields its rows as they stand."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields, table, text
from caem_jax.readers.fields import BadValue

MAX_WORDS = 2_000
Window = tuple[float, float]


class Row(NamedTuple):
    place: str
    qid: str | int | None
    video: str
    sentence: str
    duration: float | None
    windows: tuple[Window, ...] | None  # None: unlabelled. Empty: a label with a blank time
    split: str = ""


@contextlib.contextmanager
def at(path: files.Path, place: str) -> Iterator[None]:
    """Gives a bad value its file and place."""
    try:
        yield
    except BadValue as error:
        raise CaemError(f"{path}, {place}: {error}.") from None


def read_rows(path: files.Path) -> Iterator[Row]:
    content = text.read_text(path)
    if text.looks_like_json(content):
        values = text.json_values(path, content)
        first = values[0][1]
        if len(values) == 1 and isinstance(first, dict) and all(isinstance(v, dict) for v in first.values()):
            return _by_video(path, first)
        if len(values) == 1 and isinstance(first, dict) and isinstance(first.get("database"), dict):
            return _by_video(path, first["database"])
        return _from_records(path, json_records(path, values))
    if re.search(r"^[ \t]*\S+[ \t]+[-+\d.,:]+[ \t]+[-+\d.,:]+[ \t]*##", content[:2000], re.MULTILINE):
        return _charades_sta(path, content)
    return _from_records(path, table.read_table(path, content, ("video", "query")))


def json_records(path: files.Path, values: list[tuple[int, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file or of one JSON array, by role."""
    placed = [(f"line {line}", value) for line, value in values]
    if len(values) == 1 and isinstance(values[0][1], list):
        placed = [(f"item {number}", value) for number, value in enumerate(values[0][1], 1)]
    records = []
    for place, value in placed:
        with at(path, place):
            records.append((place, fields.by_role(value)))
    return records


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


def span_lists(value: Any) -> list[list[Any]]:
    """One span or several, each a list that starts with its two ends."""
    if isinstance(value, list) and value and not isinstance(value[0], list):
        value = [value]
    if not isinstance(value, list) or not all(isinstance(span, list) and len(span) >= 2 for span in value):
        raise BadValue(f"{quoted(value)} is not a list of spans. Write [[start, end], ...]")
    return value


def _windows(value: Any, per_second: float = 1.0) -> tuple[Window, ...]:
    spans = span_lists(value)
    if any(len(span) > 2 for span in spans):
        raise BadValue(f"{quoted(value)} has more than a start and an end. Write [[start, end], ...]")
    whole = [span for span in spans if not any(map(fields.is_blank, span))]
    return tuple((fields.seconds(start) / per_second, fields.seconds(end) / per_second) for start, end in whole)


def optional_seconds(value: Any) -> float | None:
    return None if fields.is_blank(value) else fields.seconds(value)


def _by_video(path: files.Path, videos: dict[str, Any]) -> Iterator[Row]:
    """ActivityNet Captions and its descendants, and TACoS, whose times are frames."""
    for video, entry in videos.items():
        with at(path, f"video {quoted(video)}"):
            record = fields.by_role(entry)
            sentences, spans = record.get("queries"), record.get("windows")
            if not isinstance(sentences, list):
                raise BadValue("there is no list of 'sentences'. See docs/formats.md for the layouts")
            if spans is not None and (not isinstance(spans, list) or len(spans) != len(sentences)):
                raise BadValue(f"its {len(sentences)} sentences need as many timestamps. Give one for each")
            duration, per_second = optional_seconds(record.get("duration")), 1.0
            if "fps" in record and "frames" in record and duration is None:
                if (per_second := fields.seconds(record["fps"])) < 1e-6:
                    raise BadValue("its fps is not above 0. Give the frame rate")
                duration = fields.seconds(record["frames"]) / per_second
            name = fields.identifier(video, "video id")
            for index, words in enumerate(sentences):
                windows = None if spans is None else _windows(spans[index], per_second)
                yield Row(f"sentence {index + 1}", None, name, sentence(words), duration, windows)


def _from_records(path: files.Path, records: list[tuple[str, dict[str, Any]]]) -> Iterator[Row]:
    """Moment-DETR's lines, and a user's table."""
    for place, record in records:
        with at(path, place):
            if record.get("windows") is not None and "start" not in record:
                windows = _windows(record["windows"])
            elif "start" in record and "end" in record:
                windows = _windows([record["start"], record["end"]])
            elif "start" in record or "end" in record:
                raise BadValue("there is only one of start and end. Give both, in columns of those names")
            else:
                windows = None
            yield Row(
                place,
                query_id(record.get("qid")),
                fields.identifier(record.get("video"), "video id"),
                sentence(record.get("query")),
                optional_seconds(record.get("duration")),
                windows,
                str(record.get("split") or ""),
            )


def _charades_sta(path: files.Path, content: str) -> Iterator[Row]:
    for number, line in text.numbered_lines(path, content):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        with at(path, f"line {number}"):
            head, marks, words = line.partition("##")
            if not marks or len(parts := head.split()) != 3:
                raise BadValue(f"{quoted(line)} is not of the form VIDEO START END##sentence. Mend or remove it")
            yield Row(f"line {number}", None, parts[0], sentence(words), None, _windows(parts[1:]))
