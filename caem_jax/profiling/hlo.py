"""Counts what a compiled program does, from the text of its HLO."""

import collections
import math
import re
from typing import NamedTuple

_COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (.+?) ({_COLLECTIVES})(-start)?\(.*?channel_id=(\d+)")
_HOST_CALL = re.compile(r"\b(infeed|outfeed)\(|is_host_transfer=true|python_\w*callback")
_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?(%\S+) [^\n]*\{$(.*?)^\}")
_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?%\S+ = (.+?) ([a-z][a-z-]*)\((.*)")
_KERNEL = re.compile(rf"fusion|custom-call|copy|sort|({_COLLECTIVES})(-start)?")
_CALLED = re.compile(r"(?:body|to_apply|calls)=(%[\w.-]+)")


class Work(NamedTuple):
    """What one run of a compiled program does."""

    kernels: int
    megabytes_written: float
    unbounded_loops: int


def _megabytes(shapes: str) -> list[float]:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    return [int(bits or 8) / 8e6 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays]


def count_work(hlo: str) -> Work:
    """The kernels of one run, and the sizes of their results. The body of a loop of unknown length counts once."""
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in _COMPUTATION.findall(hlo)}

    def count(name: str) -> Work:
        parts = [Work(0, 0.0, 0)]
        for shapes, operation, rest in _INSTRUCTION.findall(bodies[name]):
            if _KERNEL.fullmatch(operation):
                parts.append(Work(1, sum(_megabytes(shapes)), 0))
            elif operation in ("while", "call", "async-start"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                parts += [count(_CALLED.findall(rest)[0])] * (int(trips[1]) if trips else 1)
                parts.append(Work(0, 0.0, operation == "while" and not trips))
        return Work(*map(sum, zip(*parts, strict=True)))

    return count("ENTRY")


def count_host_calls(hlo: str) -> int:
    return len(_HOST_CALL.findall(hlo))


def count_collectives(hlo: str) -> dict[str, dict[str, float]]:
    """For each kind: how many the program holds, and the size of their results on one chip."""
    found: dict[str, dict[str, float]] = collections.defaultdict(lambda: {"count": 0, "megabytes": 0.0})
    # An asynchronous collective is printed once for each of its phases, under one channel.
    for shapes, kind, is_start, _ in {match[3]: match for match in _COLLECTIVE.findall(hlo)}.values():
        sizes = _megabytes(shapes)
        found[kind]["count"] += 1
        found[kind]["megabytes"] += max(sizes) if is_start and kind != "all-reduce" else sum(sizes)
    return dict(found)
