"""Finds the spans in a model's answer in free text, such as "from 3.2 to 10 seconds" or "00:03 - 00:10"."""

import re
import unicodedata

from caem_jax.readers.units import Unit

_NUMBER = r"\d{1,9}(?:\.\d{1,20})?"
_SECONDS = r"(?:seconds?|secs?|s)(?![a-z])|秒"
_MINUTES = r"(?:minutes?|mins?|m)(?![a-z])|分钟?"
_SCALES = {r"(?:milliseconds?|ms)\b": 0.001, _SECONDS: 1.0, _MINUTES: 60.0}
_TIME = re.compile(
    rf"""(?<![\da-z.:])(?:
        (?P<clock>\d{{1,3}}(?::\d\d){{1,2}}(?:[.,]\d{{1,6}})?)(?!:?\d)(?:\ ?(?:{_SECONDS}|{_MINUTES}))?
        | (?P<minutes>\d{{1,4}})\ ?(?:{_MINUTES}),?\ ?(?:and\ )?(?P<seconds>{_NUMBER})\ ?(?:{_SECONDS})
        | (?P<number>{_NUMBER})(?![.:]?\d)(?:st|nd|rd|th)?
          (?:[\ -]?(?P<unit>{"|".join(_SCALES)}|%|percent\b|frames?\b))?
    )""",
    re.VERBOSE,
)
_ABOUT = r"(?:(?:the|about|around|approximately|roughly|frame|second|time|timestamp) )*"
_JOINS = re.compile(rf"[\s>\"')*]*(?:mark )?(?:-+>?|[–—~→]|to|until|till|through|到|至)[\s<\"'(*]*{_ABOUT}")
_LISTS = re.compile(rf"[\s>\"']*(?:mark )?(?:,|and|)[\s<\"']*{_ABOUT}")
_OPENS_A_LIST = re.compile(rf"(?:[\[(<][\s\"']*|between {_ABOUT}|between frames |^)$")
_STARTS = re.compile(r"(?:start|begin|began)[^\d.]{0,70}$")
_ENDS = re.compile(r"(?<![a-z])(?:end|stop|finish|until|conclude)[^\d.]{0,70}$")
_COUNTS_THINGS = re.compile(r" (?!(?:in|of|and|or|when|where|while|as|is|with|the|on|during|into)\b)[a-z]")


def spans_in_text(answer: str, unit: Unit) -> list[tuple[float, float]]:
    """Every span that the answer states, in order. `unit` is that of bare numbers.

    The result is in seconds, or in shares of the video for a relative unit. A span in a unit that cannot be
    converted, such as frames without a rate, is left out.
    """
    text = " ".join(unicodedata.normalize("NFKC", answer).lower().rpartition("</think>")[2].split())
    text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    text = re.sub(r"(?<=[a-z\"']):(?=\d)", ": ", text)
    times = list(_TIME.finditer(text))
    marked: list[tuple[float, float]] = []
    bare: list[tuple[float, float]] = []
    index = 0
    while index + 1 < len(times):
        first, second = times[index : index + 2]
        before = text[max(first.start() - 80, 0) : first.start()]
        between = text[first.end() : second.start()]
        after = times[index + 2] if index + 2 < len(times) else None
        # In "it starts at 0:00 - 0:03 and ends at 0:06", the first two times are both the start.
        vague = after and _STARTS.search(before) and _ENDS.search(text[second.end() : after.start()][-80:])
        if vague and after and _JOINS.fullmatch(between[:80]):
            second = after
            index = index + 1
        elif not _are_a_span(before, between):
            index += 1
            continue
        index += 2
        has_unit = any(time["unit"] or not time["number"] for time in (first, second))
        if not has_unit and _COUNTS_THINGS.match(text, second.end()) and "." not in first[0] + second[0]:
            continue
        named = "frame" if re.search(r"frames? $", before) else ""
        start = _value(first, second["unit"] or named, unit)
        end = _value(second, first["unit"] or named, unit)
        if start is not None and end is not None:
            (marked if has_unit else bare).append((start, end))
    return list(dict.fromkeys(marked or bare))


def _are_a_span(before: str, between: str) -> bool:
    if len(between) > 300:
        return False
    if _JOINS.fullmatch(between) or (_STARTS.search(before) and _ENDS.search(between)):
        return True
    return bool(_OPENS_A_LIST.search(before) and _LISTS.fullmatch(between))


def _value(time: re.Match[str], shared_unit: str, unit: Unit) -> float | None:
    if time["number"]:
        number = float(time["number"])
        word = time["unit"] or shared_unit
        if not word or word.startswith(("%", "percent", "frame")):
            fits = not word or unit.name == ("frames" if word.startswith("frame") else "percent")
            return round(number * unit.scale, 12) if fits and unit.scale else None
        seconds = number * next(scale for pattern, scale in _SCALES.items() if re.fullmatch(pattern, word))
    else:
        parts = time["clock"].replace(",", ".").split(":") if time["clock"] else [time["minutes"], time["seconds"]]
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    return None if unit.relative else round(seconds, 9)
