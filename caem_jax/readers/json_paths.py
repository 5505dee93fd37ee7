"""JSONPath (RFC 9535), through what the library's versions 1 and 2 share. Version 2 needs Python 3.12."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jsonpath_rfc9535 as jsonpath

from caem_jax.errors import CaemError

Node = jsonpath.JSONPathNode

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def _segments(canonical: str) -> list[str]:
    """The segments of a path in its canonical form, with each string emptied: $['a']..[0] gives [''] and ..[0]."""
    segments = [""]
    depth = 0
    for character in _STRING.sub("''", canonical.removeprefix("$")):
        segments[-1] += character
        depth += {"[": 1, "]": -1}.get(character, 0)
        if character == "]" and depth == 0:
            segments.append("")
    return segments[:-1]


class JsonPath:
    """A compiled path. `is_name` tells for each segment whether it spells out one name."""

    def __init__(self, path: str) -> None:
        self._query = jsonpath.compile(path)
        segments = _segments(str(self._query))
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
