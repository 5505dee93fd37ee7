"""Turns the raw times of selected rows into seconds, or into shares of the video."""

import functools
import math
from typing import Any

from caem_jax.errors import quoted
from caem_jax.readers import answers, fields
from caem_jax.readers.fields import BadValue
from caem_jax.readers.selection import Record, Selection
from caem_jax.readers.units import Unit


def span_lists(value: Any) -> list[list[Any]]:
    """One span or several, each a list that starts with its two ends."""
    if isinstance(value, dict) or (isinstance(value, list) and value and not isinstance(value[0], list | dict)):
        value = [value]
    if isinstance(value, list):
        value = [_as_list(span) if isinstance(span, dict) else span for span in value]
    if not isinstance(value, list) or not all(isinstance(span, list) and len(span) >= 2 for span in value):
        raise BadValue(f"{quoted(value)} is not a list of spans. Write [[start, end], ...]")
    return value


def _as_list(span: dict[str, Any]) -> Any:
    names = fields.names_by_role(tuple(span))
    ends = span.get(names.get("windows", ""))
    if names.keys() >= {"start", "end"}:
        ends = [_in_seconds(span[names[role]], fields.scale_of(names[role])) for role in ("start", "end")]
    if not isinstance(ends, list):
        return span
    return [*ends, span[names["score"]]] if "score" in names else ends


def _in_seconds(value: Any, scale: float) -> Any:
    return value if scale == 1 or fields.is_blank(value) else fields.seconds(value, scale=scale)


@functools.lru_cache(maxsize=256)
def _unit_in(name: str) -> Unit:
    if "frame" in name.lower() and "time" not in name.lower():
        return Unit.parse("frames")
    return Unit("", fields.scale_of(name))


class TimeReader:
    """Reads the times of one file, whose numbers share a unit and a decimal mark."""

    def __init__(self, selection: Selection, unit: Unit) -> None:
        self._selection = selection
        self.unit = unit if unit.name else Unit.parse(selection.layout.unit)
        cells = (record.values.get(role) for record in selection.records for role in ("start", "end", "duration"))
        self.mark = fields.decimal_mark(cell for cell in cells if isinstance(cell, str))

    def number(self, record: Record, role: str, value: Any, scale: float) -> float:
        if self.unit.name == "percent" and isinstance(value, str):
            value = value.strip().removesuffix("%")
        try:
            return fields.seconds(value, self.mark, scale)
        except BadValue as error:
            remedy = f", or give {self._selection.argument('unit', 'percent')}" if str(value).endswith("%") else ""
            column = repr(record.names.get(role)) if self._selection.document.table else ""
            raise type(error)(f"{error}{remedy}", column) from None

    def duration(self, record: Record) -> float | None:
        stated = record.values.get("duration")
        if fields.is_blank(stated):
            return None
        return self.number(record, "duration", stated, fields.scale_of(record.names["duration"]))

    def unit_of(self, record: Record, role: str) -> Unit:
        """The unit that the user gave, or else the layout's, or else the one in the value's name."""
        unit = self.unit if self.unit.name else _unit_in(record.names.get(role, ""))
        if unit.scale is not None:
            return unit
        if fields.is_blank(record.values.get("fps")):
            raise BadValue(
                f"this file ({self._selection.layout.name}) counts time in frames, and gives no frame rate. "
                f"Give it with {self._selection.argument('unit', 'frames:RATE')}"
            )
        rate = fields.seconds(record.values["fps"])
        if rate < 1e-6:
            raise BadValue("its fps is not above 0. Give the frame rate")
        return Unit("frames", 1 / rate)

    def spans(
        self, record: Record, role: str, value: Any, offsets: tuple[int, int] | None = None, blanks: bool = False
    ) -> list[tuple[float, float, list[Any]]]:
        """The start, the end and what follows them, for each span. One that lacks an end is NaN, with `blanks`."""
        roles = ("start", "end") if role == "start" else (role, role)
        units = [self.unit_of(record, role) for role in roles]
        if isinstance(value, str):
            return [(start, end, []) for start, end in answers.spans_in_text(value, units[0])]
        offsets = offsets or (self._selection.layout.offsets if units[0].name == "frames" else (0, 0))
        spans = []
        for span in span_lists(value):
            if not (fields.is_blank(span[0]) or fields.is_blank(span[1])):
                start, end = (self._edge(record, roles[n], span[n], units[n], offsets[n]) for n in (0, 1))
                spans.append((start, end, span[2:]))
            elif blanks:
                spans.append((math.nan, math.nan, span[2:]))
        return spans

    def _edge(self, record: Record, role: str, value: Any, unit: Unit, offset: int) -> float:
        scale = unit.scale or 1.0
        if unit.name == "frames" and not isinstance(value, str):
            # Dividing by the rate, as the field's loaders do, can differ from a product in the last digit.
            rate = 1 / scale if self.unit.scale else fields.seconds(record.values["fps"])
            return (self.number(record, role, value, 1.0) + offset) / rate
        time = self.number(record, role, value, scale)
        return round(time + offset * scale, 12) if offset or scale != 1 else time


def paired_ends(values: dict[str, Any]) -> Any:
    """The spans that a row's start and end give. Each may be one time, or a list of times."""
    if not values.keys() >= {"start", "end"}:
        raise BadValue("there is only one of start and end. Give both, in columns of those names")
    start = values["start"]
    end = values["end"]
    if not (isinstance(start, list) and isinstance(end, list)):
        return [[start, end]]
    if len(start) != len(end):
        raise BadValue(f"it has {len(start)} starts and {len(end)} ends. Give as many of each")
    return [list(pair) for pair in zip(start, end, strict=True)]
