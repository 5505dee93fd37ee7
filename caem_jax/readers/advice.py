"""Says what a file of an unknown layout holds, and guesses the fields that would read it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.readers import fields
from caem_jax.readers.documents import Document
from caem_jax.readers.selection import FileKind, beginning

_START = re.compile(r"start|begin|from|onset|first", re.I)
_END = re.compile(r"end|stop|until|offset|last", re.I)


def _step(path: str, key: str | int) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}".lstrip(".") if key.isidentifier() else f"{path}[{json.dumps(key)}]"


def _time(value: Any) -> float | None:
    try:
        return fields.seconds(value.removesuffix("%") if isinstance(value, str) else value)
    except fields.BadValue:
        return None


def _is_span(value: Any) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]
    if not isinstance(value, list) or len(value) not in (2, 3):
        return False
    start, end = map(_time, value[:2])
    return start is not None and end is not None and start <= end


def leaves(row: Any, path: str = "", depth: int = 3) -> dict[str, Any]:
    """A row's plain values and spans, by their paths."""
    if not isinstance(row, dict | list) or not depth or (path and _is_span(row)):
        return {path: row}
    found: dict[str, Any] = {}
    for key, value in row.items() if isinstance(row, dict) else enumerate(row[: 1 if path else 20]):
        plain = not path and isinstance(key, str) and not isinstance(value, dict | list)
        found |= leaves(value, key if plain else _step(path, key), depth - 1)  # type: ignore[arg-type]
    return found


def guess_times(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Where rows of `leaves` seem to hold a moment: as one span, or as two rising numbers."""
    for path in rows[0]:
        if all(_is_span(row.get(path)) for row in rows):
            return {"windows": path}
    columns = {path: [_time(row.get(path)) for row in rows] for path in list(rows[0])[:100]}
    numbers = {
        path: [time for time in times if time is not None]
        for path, times in columns.items()
        if None not in times and not re.search(r"(\b|_|q)(id|idx|index)$|height|width", path, re.I)
    }
    pairs = [
        (not (_START.search(start) and _END.search(end)), later - earlier, start, end)
        for earlier, start in enumerate(numbers)
        for later, end in enumerate(numbers)
        if start != end and all(a < b for a, b in zip(numbers[start], numbers[end], strict=True))
    ]
    likely = [pair for pair in pairs if not pair[0] or pair[1] == 1]
    return dict(zip(("start", "end"), min(likely, key=lambda pair: pair[0])[2:], strict=True)) if likely else {}


def _collections(value: Any, path: str = "", depth: int = 6) -> Iterator[tuple[str, list[Any]]]:
    """Each path that could be the rows, with the rows, innermost first."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    if not depth or not items or _is_span(value):
        return
    shapes = {frozenset(item) if isinstance(item, dict) else type(item) for item in items[:3]}
    alike = isinstance(value, list) or (len(shapes) == 1 and len(items) > 1)
    if alike and all(isinstance(item, dict | list) for item in items):
        yield from _collections(items[0], f"{path}[*]", depth - 1)
        yield f"{path}[*]", items[:5]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _collections(item, _step(path, key), depth - 1)


def _guess(rows: list[Any], path: str, is_keyed: bool) -> dict[str, str]:
    found = [leaves(row) for row in rows]
    spelt = fields.names_by_role(tuple(found[0]))
    texts = {path: value for path, value in found[0].items() if isinstance(value, str) and _time(value) is None}
    sentences = sorted((path for path in texts if " " in texts[path].strip()), key=lambda path: -len(texts[path]))
    words = [path for path in texts if path not in sentences and texts[path]]
    videos = [path for path in words if re.search("vid|clip|film|movie|file", path, re.I)] + words
    guess = {
        "rows": "" if path == "[*]" else path,
        "video": spelt.get("video") or next(iter(videos), "@key" if is_keyed else ""),
        "query": spelt.get("query") or next(iter(sentences), ""),
    }
    others = [{path: value for path, value in row.items() if path != spelt.get("duration")} for row in found]
    return {role: path for role, path in (guess | guess_times(others)).items() if path}


def unknown_layout(document: Document, problem: str, kind: FileKind) -> CaemError:
    root = beginning(document.root, 20)
    options = [(_guess(rows, path, isinstance(root, dict)), rows[0]) for path, rows in _collections(root)]
    guess, row = max(options, key=lambda option: len(option[0].keys() - {"rows", "end"}), default=({}, document.root))
    held = some_of((f"{path[:40] or 'it'}={quoted(value, 30)}" for path, value in leaves(row).items()), 10)
    if kind.prefix == "prediction_":
        guess = {"predicted" if role == "windows" else role: path for role, path in guess.items()}
        wanted = {} if guess.keys() & {"predicted", "start"} else {"predicted": "PATH"}
    else:
        wanted = {"video": "PATH", "query": "PATH"}
    paths = ",".join(f"{role}={path[:80]}" for role, path in (wanted | guess).items())
    remedy = fields.reading_argument(f"{kind.prefix}fields", paths)
    header = " A table without a header row is read by position, as in video=[0],start=[1]." if document.table else ""
    return CaemError(
        f"{document.path}: {problem} Its first row holds {held or 'nothing'}. "
        f"Say where each value lies, perhaps with {remedy}.{header} See docs/data.md."
    )
