"""The cues of a subtitle file, as pysubs2 reads them.

It gives up a file at one bad time, and loses words in silence around an odd line. So each cue is first mended, or else
named and left out.
"""

import functools
import html
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, quoted

# Loose, so that a line with mistyped times is noticed and not taken for text. The last kind is SubViewer's.
_LINE_OF_TIMES = r"^[ \t]*(?:\S{0,8}\d:\d.{0,20}-->|\S{0,8}\d:\d+[:.,]\d.{0,20}[-–— ]>|\d+:\d\d:\d\d\.\d+,\d+:)"
_CUES = {
    "vtt": rf"(?m)({_LINE_OF_TIMES}(?s:.*?)(?={_LINE_OF_TIMES}|\Z))",
    "ass": r"(?m)^[ \t]*(Dialogue:.*)",
    "sami": r"(?is)(<sync\b.*?(?=<sync\b|</body|</sami|\Z))",
    "ttml": r"(?s)(<p\s[^<>]*/>|<p\s(?:(?!<p\s).)*?</p>)",
}
_TIME = r"(?=\d+:\d+[:.,]\d)(?:(\d{1,4}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,3})\d*)?"
_TIMES = re.compile(rf"\s*{_TIME}\s*(?:[-–— ]+>|,)\s*{_TIME}(?!\S)")
_NAME_OF_THE_NEXT = re.compile(r"\n(?:[ \t]*\n.+| *\d+ *)\n\Z|\n\n *\d+\s*\Z")
_WEBVTT_BLOCK = re.compile(r"\n\n(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*")
_TAG = r"/? ?[biu] ?>|/?(?:[csv]|font|span|lang|ruby|rt|em)\b[^<>]*>"
_NO_MARKUP = re.compile(rf"<(?!(?i:{_TAG}))|\{{(?!\\[^{{}}]*\}})|\\(?!N)|:")  # Two clocks in a line would start a cue.
_FIELDS = "Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text"


class Cue(NamedTuple):
    """Plain text, and the seconds on a player's clock between which it is shown or said."""

    start: float
    end: float
    text: str


def parse(path: files.Path, content: str, on_bad_cue: Callable[[str], object] | None = None) -> list[Cue]:
    """In any format, whatever the file's name says. The file's order and its line breaks are kept.

    A cue whose times cannot be read is an error, unless `on_bad_cue` takes the message.
    """
    import pysubs2

    kind, mend = _format_of(content)
    mended = []
    line = 1
    for number, part in enumerate(re.split(_CUES[kind], content + "\n\n") if kind else [content]):
        try:
            if number % 2:
                mended.append(mend(part))
            elif kind in (None, "ttml"):  # The others need nothing from around their cues.
                mended.append(part)
        except (ValueError, KeyError, NotImplementedError):
            times = quoted(part.splitlines()[0])
            message = (
                f"{path}, line {line}: the times {times} cannot be read. Write them as 00:01:05.500 --> 00:01:10.000."
            )
            if on_bad_cue is None:
                raise CaemError(message) from None
            on_bad_cue(message)
        line += part.count("\n")
    try:
        events = pysubs2.SSAFile.from_string("".join(mended), kind)
    except (ValueError, LookupError, TypeError, SyntaxError, RuntimeError, pysubs2.Pysubs2Error) as error:
        reason = "" if isinstance(error, pysubs2.FormatAutodetectionError) else f" ({error})"
        raise CaemError(f"{path} holds no cues that can be read{reason}. Convert it to SubRip.") from None
    if kind == "sami":  # A cue stays until the next, but pysubs2 guesses its end.
        for event, following in itertools.pairwise(events):
            event.end = following.start
    return [Cue(event.start / 1000, event.end / 1000, words_of(event)) for event in events]


def words_of(event: Any) -> str:
    """Those of an `SSAEvent`, without their styling. A drawing has none."""
    return html.unescape(event.plaintext).strip() if event.is_text else ""


def _format_of(content: str) -> tuple[str | None, Callable[[str], str]]:
    """pysubs2's name for it, or None for its own guess, and what mends one cue."""
    if re.search(r"(?m)^[ \t]*\[(Script Info|Events)\]", content):
        stated = re.search(r"(?m)^[ \t]*Format:(.*(?i:text))[ \t]*$", content)
        return "ass", functools.partial(_as_substation, re.findall(r"\w+", (stated[1] if stated else _FIELDS).lower()))
    if "WEBVTT" in content[:100] or re.search(_LINE_OF_TIMES, content, re.MULTILINE):
        is_unpadded = bool(re.search(r"(?m)^\d+:\d:\d+\.\d+ -->", content))  # Teams writes 5.050 as 0:0:5.50.
        return "vtt", functools.partial(_as_webvtt, "WEBVTT" in content[:100], is_unpadded)
    if "<sami" in content[:1000].lower():
        return "sami", lambda cue: _tried(f"{cue}</sync>", "sami")
    return "ttml" if "/ns/ttml" in content else None, _as_ttml


def _as_webvtt(has_blocks: bool, is_unpadded: bool, cue: str) -> str:
    """From SubRip, SubViewer or loose WebVTT. What only looks like markup is escaped."""
    found = _TIMES.match(cue)
    if not found:
        raise ValueError
    clock = "{}:{:0>2}:{:0>2}." + ("{:0>3}" if is_unpadded else "{:0<3}")
    times = f"{clock} --> {clock}".format(*found.groups("0"))
    words = _NAME_OF_THE_NEXT.sub("", cue)
    if has_blocks:
        words = _WEBVTT_BLOCK.sub("", words)
    words = re.sub(r"\n\s*|<br */?>|\[br\]", r"\\N", words.partition("\n")[2])
    words = re.sub(r"<[\d:.]+>", "", words)  # the times of single words
    return f"{times}\n{_NO_MARKUP.sub(lambda sign: f'&#{ord(sign[0])};', words)}\n"


def _as_substation(names: list[str], cue: str) -> str:
    """pysubs2 expects the usual fields, whatever the file states."""
    fields = dict(zip(names, cue.removeprefix("Dialogue:").split(",", len(names) - 1), strict=True))
    return _tried(f"Dialogue: 0,{fields.get('start')},{fields.get('end')},,,0,0,0,,{fields.get('text')}\n", "ass")


def _as_ttml(cue: str) -> str:
    """Its names and its offset are stated around it, so only its times can be tried."""
    from pysubs2.formats.ttml import TTMLFormat

    for time in re.findall(r"""\s(?:begin|end|dur)\s*=\s*["']([^"']+)""", cue.partition(">")[0]):
        TTMLFormat.timestamp_to_ms(time)
    return cue


def _tried(cue: str, kind: str) -> str:
    import pysubs2

    pysubs2.SSAFile.from_string(cue, kind)
    return cue
