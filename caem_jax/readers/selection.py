"""Picks rows out of a document, and each role's value out of a row. `--fields` and every known layout use this."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jsonpath_rfc9535 as jsonpath
import regex

from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields
from caem_jax.readers.documents import Document

Node = jsonpath.JSONPathNode
Item = TypeVar("Item")

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SEGMENT = regex.compile(r"\.{0,2}(\[(?:[^\[\]]|(?1))*\])")  # A filter may hold brackets of its own.


class JsonPath:
    """A compiled path. `is_name` tells for each segment whether it spells out one name."""

    def __init__(self, path: str) -> None:
        self._query = jsonpath.compile(path)
        segments = [found[0] for found in _SEGMENT.finditer(_STRING.sub("''", str(self._query)))]
        self.is_name = [segment.endswith("['']") for segment in segments]
        self.is_singular = all(re.fullmatch(r"\[(''|-?\d+)\]", segment) for segment in segments)

    def __str__(self) -> str:
        return str(self._query)

    def find(self, root: Any) -> Iterator[Node]:
        try:
            yield from self._query.finditer(root)
        except jsonpath.JSONPathError as error:
            raise CaemError(f"The path {self} cannot be followed ({error}). Write it out in full.") from None


@functools.lru_cache(maxsize=256)
def compile_path(path: str) -> JsonPath | None:
    """The leading $ may be left out. What is no path may still be a column's name, such as "Begin Time - msec"."""
    if not path.startswith("$"):
        path = f"${path}" if path[0] in "[." else f"$.{path}"
    try:
        return JsonPath(path)
    except (jsonpath.JSONPathError, RecursionError):
        return None


def holders(root: Any, node: Node) -> list[dict[str, Any]]:
    """The objects that hold a node, nearest first."""
    found = []
    value = root
    for step in node.location:
        if isinstance(value, dict):
            found.append(value)
        value = value[step]
    return found[::-1]


Values = dict[str, Any]

TIMES = ("start", "end", "windows", "predicted")
# A value that is the same for a whole video may stand once, in an object around the rows.
_OF_THE_VIDEO = ("video", "duration", "split", "fps", "frames")
_NEVER_INHERITED = (*TIMES, "score", "rank")
_REPLACES = {"query": ("queries",), "start": ("windows", "predicted"), "end": ("windows", "predicted")}
_REPLACES |= {"windows": ("start", "end"), "predicted": ("start", "end")}
_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class FileLayout:
    """A way to lay out a file. Roles that `fields` leaves out are found by their usual spellings."""

    name: str
    fields: str  # as in --fields
    marks: tuple[str, ...] = ()  # paths that only a row of this layout has
    defaults: str = ""  # as `fields`, for roles that a row does not spell
    unit: str = ""
    offsets: tuple[int, int] = (0, 0)  # added to the first and last frame, to give the moment's edges
    refine: Callable[[Values], Values | None] = lambda values: values  # None for a row of another layout
    note: str = ""


class FileKind(NamedTuple):
    """What a file is read for, such as annotations or predictions."""

    layouts: Sequence[FileLayout]
    tests: Sequence[Callable[[Values], bool]]  # The first layout whose rows pass the first is taken, or else the next.
    spell: Callable[[tuple[str, ...]], Mapping[str, str]] = fields.names_by_role
    prefix: str = ""  # of the arguments `fields` and `unit`


class Record(NamedTuple):
    place: str
    row: Any  # as the file has it
    values: Values
    names: dict[str, str]  # where each value was found


def parse_fields(text: str, roles: Sequence[str] | None = None) -> dict[str, str]:
    """Reads "video=vid,start=ts[0]". An empty path says that the file has no such value."""
    paths = {}
    for part in re.split(r",(?=\s*\w+\s*=(?!=))", text.strip().strip(",")) if text.strip() else ():
        role, equals, path = (piece.strip() for piece in part.partition("="))
        if not equals or role in paths or (roles and role not in roles):
            raise CaemError(
                f"{quoted(part)} does not give a field. Write ROLE=PATH once for each, joined by commas, "
                f"where ROLE is one of {', '.join(roles or ())}."
            )
        paths[role] = path
    return paths


def _within(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    if (
        path.isidentifier()
        or path[0] in "@^"
        or not isinstance(value, dict | list)
        or (query := compile_path(path)) is None
    ):
        return _ABSENT
    found = [node.value for node in query.find(value)]
    return _ABSENT if not found else found[0] if query.is_singular else found


class Selection:
    """A document's rows under one layout, with the user's own fields on top."""

    def __init__(self, document: Document, layout: FileLayout, given: Mapping[str, str], kind: FileKind) -> None:
        self.document = document
        self.layout = layout
        self.given = given
        self.kind = kind
        self._replaced = {other for role in given for other in _REPLACES.get(role, ())}
        own = {role: path for role, path in parse_fields(layout.fields).items() if role not in self._replaced}
        self.paths = own | dict(given)
        self._defaults = parse_fields(layout.defaults)
        root = document.root
        is_one_row = isinstance(root, dict) and not all(isinstance(value, dict | list) for value in root.values())
        self.rows = self._rows_query(self.paths.pop("rows", "$" if is_one_row else "*") or "$")
        self._replaced |= {other for role in self.paths for other in _REPLACES.get(role, ())} | set(self.paths)
        self._open_places = [-back for back, is_name in enumerate(reversed(self.rows.is_name), 1) if not is_name]
        self._taken = set(self.paths.values())

    def _rows_query(self, path: str) -> JsonPath:
        root = self.document.root
        if isinstance(root, dict) and path in root:
            path = f"[{path!r}]"
        elif isinstance(root, list) and (path[0].isalpha() or path.startswith("['")):
            path = f"[*]{path}" if path[0] == "[" else f"[*].{path}"
        query = compile_path(path)
        if query is None:
            raise CaemError(f"rows={path} is not a JSONPath. Write one such as rows=data.items[*].")
        if "rows" in self.given and query.is_name and query.is_name[-1]:
            held = next((node.value for node in query.find(root)), None)
            if isinstance(held, list) or (
                isinstance(held, dict) and all(isinstance(item, dict | list) for item in held.values())
            ):
                return JsonPath(f"{query}[*]")  # The path names the list, not its items.
        return query

    def _key(self, node: Node) -> str | None:
        """The nearest key above a row that the path of the rows does not spell out."""
        for place in self._open_places:
            part = node.location[place]
            if isinstance(part, str):
                return part
        return None

    def _place(self, node: Node) -> str:
        first, *deeper = node.location or (None,)
        steps = "".join([f"[{part!r}]" for part in deeper])[:100]
        if isinstance(first, int):
            place = self.document.places[first] if self.document.places else f"item {first + 1}"
            return f"{place}, {steps}" if steps else place
        if self.paths.get("video") == "@key" and node.location[-1:] == (self._key(node),):
            return f"video {quoted(node.location[-1])}"
        return "line 1" if first is None else f"[{quoted(first)}]{steps}"

    def _lookup(self, node: Node, path: str, inherit: bool = False) -> Any:
        value = _within(node.value, path)
        if value is not _ABSENT:
            return value
        if path in ("@", "@file"):
            return node.value if path == "@" else self.document.video
        if path == "@key":
            key = self._key(node)
            return _ABSENT if key is None else key
        if path == "@index":
            return node.location[-1] if node.location and isinstance(node.location[-1], int) else _ABSENT
        if "+" in path.strip("+"):
            parts = [self._lookup(node, part, inherit) for part in path.split("+") if part]
            return _ABSENT if _ABSENT in parts else "_".join(map(str, parts))
        for holder in holders(self.document.root, node) if inherit or path.startswith("^") else ():
            value = _within(holder, path.removeprefix("^") or "^")
            if value is not _ABSENT:
                return value
        return _ABSENT

    def _record(self, node: Node) -> Record | None:
        row = node.value if isinstance(node.value, dict) else {}
        spelt = self.kind.spell(tuple(row))
        names = {role: name for role, name in spelt.items() if role not in self._replaced and name not in self._taken}
        values = {role: row[name] for role, name in names.items()}
        is_flat = "video" in values or self.paths.get("video") in row
        for holder in holders(self.document.root, node):
            if len(holder) > 100:
                continue  # Its keys are ids, not names.
            outer = self.kind.spell(tuple(holder))
            for role in _OF_THE_VIDEO:
                name = outer.get(role) or (outer.get("id") if role == "video" else None)
                if (
                    name
                    and role not in values
                    and role not in self._replaced
                    and isinstance(holder[name], str | int | float)
                ):
                    names[role] = name
                    values[role] = holder[name]
        unspelt = {role: path for role, path in self._defaults.items() if role not in {*values, *self._replaced}}
        if not node.location or isinstance(node.location[-1], int):
            unspelt.pop("qid", None)  # A key further up belongs to many rows.
        for role, path in (unspelt | self.paths).items():
            if path and (value := self._lookup(node, path, role not in _NEVER_INHERITED)) is not _ABSENT:
                only = isinstance(value, list) and len(value) == 1 and role not in ("windows", "predicted", "queries")
                names[role] = path
                values[role] = value[0] if only else value
        # A bare id names the video if nothing else does. Under a video, it may well count from 0 in each.
        if "id" in values and "video" not in values and "video" not in self._replaced:
            names["video"] = names["id"]
            values["video"] = values["id"]
        elif "id" in values and "qid" not in {*values, *self._replaced} and is_flat:
            names["qid"] = names["id"]
            values["qid"] = values["id"]
        refined = self.layout.refine(values)
        return None if refined is None else Record(self._place(node), node.value, refined, names)

    @functools.cached_property
    def records(self) -> list[Record]:
        records = []
        for node in self.rows.find(self.document.root):
            record = self._record(node)
            if record is None:
                raise CaemError(
                    f"{self.document.path}, {self._place(node)}: unlike the other rows, this one is not laid out as "
                    f"{self.layout.name}. Mend or remove it."
                )
            records.append(record)
        return records

    def read(self, reader: Callable[[Record], Item]) -> list[Item]:
        """What `reader` makes of each row. A bad value is refused with its file and place."""
        items = []
        for record in self.records:
            with fields.at(self.document.path, record.place):
                items.append(reader(record))
        return items

    def argument(self, name: str, value: str) -> str:
        return fields.reading_argument(self.kind.prefix + name, value)

    def fits(self, complete: Callable[[Values], bool], sample: int) -> bool:
        for node in itertools.islice(self.rows.find(self.document.root), sample):
            if not node.location and isinstance(node.value, list):
                continue  # The whole list is no row.
            marked = all(self._lookup(node, mark) is not _ABSENT for mark in self.layout.marks)
            if marked and (record := self._record(node)) and complete(record.values):
                return True
        return False


def beginning(value: Any, most: int, depth: int = 3) -> Any:
    """A document cut to its first few entries at each level, which is enough to tell its layout."""
    if depth and isinstance(value, list):
        return [beginning(item, most, depth - 1) for item in value[:most]]
    if depth and isinstance(value, dict):
        return {key: beginning(item, most, depth - 1) for key, item in itertools.islice(value.items(), most + 200)}
    return value


def recognise(document: Document, kind: FileKind, given: Mapping[str, str]) -> Selection | None:
    for most in (20, 2000):
        sample = dataclasses.replace(document, root=beginning(document.root, most))
        for complete, layout in itertools.product(kind.tests, kind.layouts):
            if "rows" in given and not layout.marks and layout is not kind.layouts[-1]:
                continue  # Such layouts say little but where the rows are.
            if Selection(sample, layout, given, kind).fits(complete, most):
                return Selection(document, layout, given, kind)
    return None


def refuse_rivals(selection: Selection, roles: Sequence[str], takes_fields: bool = True) -> None:
    """Refuses rows in which two names spell one role, and their values differ."""

    @functools.cache
    def contested(keys: tuple[str, ...]) -> list[tuple[str, list[str]]]:
        found = [(role, [keys[index] for index in fields.rivals(keys, role)]) for role in {*roles, "video"}]
        # JSON often repeats a video as a path. A clip beside a video matters anywhere: times count from one of them.
        return [
            (role, names)
            for role, names in sorted(found)
            if len(names) > 1 and (role in roles or any("clip" in name.lower() for name in names))
        ]

    for place, row, _, used in selection.records:
        for role, names in contested(tuple(row)) if isinstance(row, dict) else ():
            if role in used and role not in selection.paths and any(row[name] != row[names[0]] for name in names):
                last = f"{role}={names[-1].strip()}"
                choice = f"choose one with {selection.argument('fields', last)}" if takes_fields else "remove them"
                raise CaemError(
                    f"{selection.document.path}, {place}: {' and '.join(repr(name.strip()) for name in names)} "
                    f"could each be the {role}, and they differ. Rename all but one, or {choice}."
                )
