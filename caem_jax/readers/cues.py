"""The cues of a subtitle file, as they are written in it.

Formats with a line of times for each cue are taken apart here, since FFmpeg and pysubs2 both lose words in silence
around one odd line. pysubs2 reads their times and styling, and all other formats.
"""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, quoted

# Loose, so that a line with mistyped times is noticed and not taken for text. The last kind is SubViewer's.
_LINE_OF_TIMES = re.compile(
    r"^([ \t]*(?:\S{0,8}\d:\d.{0,20}-->|\S{0,8}\d:\d+[:.,]\d.{0,20}[-–— ]>|\d+:\d\d:\d\d\.\d+,\d+:).*)", re.MULTILINE
)
_TIME = r"(?=\d+:\d+[:.,]\d)(?:(\d{1,4}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,3})\d*)?"
_TIMES = re.compile(rf"\s*{_TIME}\s*(?:[-–— ]+>|,)\s*{_TIME}(?!\S)")
_NAME_OF_THE_NEXT = re.compile(r"\n(?:[ \t]*\n.+\n| *\d+ *\n|\n *\d+\s*)\Z")
_WEBVTT_BLOCK = re.compile(r"\n\n(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*")
_LINE_BREAK = re.compile(r"<br */?>|\[br\]|\\N")
_STYLING = re.compile(r"\{\\[^{}]*\}|<[\d:.]+>|</? ?[biu] ?>|</?(?:[csv]|font|span|lang|ruby|rt|em)\b[^<>]*>", re.I)
_SAMI_CUE = re.compile(r"<sync\b.*?(?=<sync\b|</body|</sami|\Z)", re.I | re.S)
_TTML_CUE = re.compile(r"<p\s[^<>]*/>|<p\s(?:(?!<p\s).)*?</p>", re.S)
_TIME_ATTRIBUTE = re.compile(r"""\s(start|begin|end|dur)\s*=\s*["']?([^\s"']+)""", re.I)
_SUBSTATION_FIELDS: tuple[str, ...] = (
    "layer",
    "start",
    "end",
    "style",
    "name",
    "marginl",
    "marginr",
    "marginv",
    "effect",
    "text",
)


class Cue(NamedTuple):
    """Plain text, and the seconds on a player's clock between which it is shown or said."""

    start: float
    end: float
    text: str


def parse(path: files.Path, content: str, on_bad_cue: Callable[[str], object] | None = None) -> list[Cue]:
    """In any format, whatever the file's name says. The file's order and its line breaks are kept.

    A cue whose times cannot be read is an error, unless `on_bad_cue` takes the message.
    """

    def bad_cue(line: int, times: str) -> None:
        message = (
            f"{path}, line {line}: the times {quoted(times)} cannot be read. "
            "Write them as 00:01:05.500 --> 00:01:10.000."
        )
        if on_bad_cue is None:
            raise CaemError(message)
        on_bad_cue(message)

    if re.search(r"^[ \t]*\[(Script Info|Events)\]", content, re.MULTILINE):
        written = _substation(content)
    elif "WEBVTT" in content[:100] or _LINE_OF_TIMES.search(content):
        written = _under_their_times(content)
    else:
        return _in_another_format(path, _without_bad_elements(content, bad_cue))
    is_unpadded = bool(re.search(r"^\d+:\d:\d+\.\d+ -->", content, re.MULTILINE))  # Teams writes 5.050 as 0:0:5.50.
    cues = []
    for line, times, words in written:
        if found := _TIMES.match(times):
            start, end = (_seconds(clock, is_unpadded) for clock in (found.groups("0")[:4], found.groups("0")[4:]))
            cues.append(Cue(start, end, words))
        else:
            bad_cue(line, times)
    return cues


def without_styling(substation: str) -> str:
    """The words of a SubStation event. A drawing has none."""
    import pysubs2

    event = pysubs2.SSAEvent(text=substation)
    return event.plaintext if event.is_text else ""


def _seconds(clock: tuple[str, ...], is_unpadded: bool) -> float:
    from pysubs2.time import timestamp_to_ms

    *whole, fraction = clock
    return timestamp_to_ms([*whole, fraction.zfill(3) if is_unpadded else fraction]) / 1000


def _under_their_times(content: str) -> Iterator[tuple[int, str, str]]:
    """The line, the times and the words of each cue of SubRip, WebVTT or SubViewer."""
    head, *parts = _LINE_OF_TIMES.split(content + "\n\n")
    line = 1 + head.count("\n")
    for times, below in zip(parts[::2], parts[1::2], strict=True):
        words = _NAME_OF_THE_NEXT.sub("", below)
        if "WEBVTT" in head[:100]:
            words = _WEBVTT_BLOCK.sub("", words)
        yield line, times, html.unescape(_STYLING.sub("", _LINE_BREAK.sub("\n", words))).strip()
        line += below.count("\n")


def _substation(content: str) -> Iterator[tuple[int, str, str]]:
    names = _SUBSTATION_FIELDS
    for line, text in enumerate(content.split("\n"), 1):
        kind, _, values = text.strip().partition(":")
        if kind == "Format" and values.lower().endswith("text"):
            names = tuple(name.strip() for name in values.lower().split(","))
        elif kind == "Dialogue":
            fields = dict(zip(names, values.split(",", len(names) - 1), strict=False))
            times = f"{fields.get('start')} --> {fields.get('end')}" if "text" in fields else text
            yield line, times, without_styling(fields.get("text", ""))


def _without_bad_elements(content: str, bad_cue: Callable[[int, str], None]) -> str:
    """pysubs2 gives up a whole file of SAMI or TTML at one time that it cannot read."""
    from pysubs2.formats.ttml import TTMLFormat

    def unless_bad(element: re.Match[str]) -> str:
        tag = element[0].partition(">")[0]
        try:
            for name, time in _TIME_ATTRIBUTE.findall(tag):
                if name.lower() == "start":
                    int(time)
                elif not _is_sami(content):
                    TTMLFormat.timestamp_to_ms(time)
        except (ValueError, NotImplementedError):
            bad_cue(1 + content.count("\n", 0, element.start()), tag)
            return ""
        return element[0]

    return (_SAMI_CUE if _is_sami(content) else _TTML_CUE).sub(unless_bad, content)


def _is_sami(content: str) -> bool:
    return "<sami" in content[:1000].lower()


def _in_another_format(path: files.Path, content: str) -> list[Cue]:
    import pysubs2

    kind = "sami" if _is_sami(content) else None
    try:
        events = pysubs2.SSAFile.from_string(content, kind)
    except (ValueError, LookupError, TypeError, SyntaxError, RuntimeError, pysubs2.Pysubs2Error) as error:
        reason = "" if isinstance(error, pysubs2.FormatAutodetectionError) else f" ({error})"
        raise CaemError(f"{path} holds no cues that can be read{reason}. Convert it to SubRip.") from None
    if kind == "sami":  # A cue stays until the next, but pysubs2 guesses its end.
        for event, following in itertools.pairwise(events):
            event.end = following.start
    return [Cue(event.start / 1000, event.end / 1000, event.plaintext) for event in events]
