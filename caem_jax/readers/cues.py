"""The cues of a subtitle file, as they are written in it."""

import html
import re
from typing import NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, quoted

# Loose, so that a line with mistyped times is noticed and not taken for text.
_TIMES = re.compile(r"^([ \t]*\S{0,8}\d:\d.{0,20}->.*)", re.MULTILINE)
_TIME_OF_A_WORD = re.compile(r"<[\d:.]+>")
_STYLING = re.compile(r"\{\\[^{}]*\}")


class Cue(NamedTuple):
    """Plain text, and the seconds on a player's clock between which it is shown or said."""

    start: float
    end: float
    text: str


def parse(path: files.Path, content: str) -> list[Cue]:
    """SubRip, WebVTT or SubStation, whatever the file's name says. The file's order and its line breaks are kept."""
    import pysubs2

    if re.search(r"^[ \t]*\[(Script Info|Events)\]", content, re.MULTILINE):
        return _substation(path, content)
    is_webvtt = "WEBVTT" in content[:100]
    _, *parts = _TIMES.split(_TIME_OF_A_WORD.sub("", content))
    if not parts and not is_webvtt:
        raise CaemError(f"{path} holds no cues. Give subtitles in the format SubRip, WebVTT or SubStation.")
    kind = "vtt" if is_webvtt or not re.match(r"\s*\d+:\d+:\d+", parts[0]) else "srt"
    time = pysubs2.formats.get_format_class(kind).TIMESTAMP  # type: ignore[attr-defined]
    blocks = []
    for times, words in zip(parts[::2], parts[1::2], strict=True):
        with_points = times.replace(",", ".")
        if len(time.findall(with_points)) != 2:
            line = content.count("\n", 0, content.find(times)) + 1
            raise CaemError(
                f"{path}, line {line}: the times {quoted(times)} cannot be read. "
                "Write them as 00:01:05.500 --> 00:01:10.000."
            )
        if kind == "vtt":
            # pysubs2 would take notes and cue names for text. Automatic captions open with a line of one space.
            words = re.split(r"\n\s*\n", words.removeprefix("\n "))[0] + "\n\n0\n"
        blocks.append(with_points + words)
    # pysubs2 drops a cue's last line if it is a number, as that of the next cue, so each is given one to drop.
    events = pysubs2.SSAFile.from_string("".join(blocks) + ("\n\n0" if kind == "srt" else ""), kind)
    return [
        Cue(event.start / 1000, event.end / 1000, html.unescape(_STYLING.sub("", event.text).replace(r"\N", "\n")))
        for event in events
    ]


def _substation(path: files.Path, content: str) -> list[Cue]:
    import pysubs2

    try:
        events = pysubs2.SSAFile.from_string(content, "ass" if "[v4+" in content.lower() else "ssa")
    except (ValueError, LookupError, TypeError, pysubs2.Pysubs2Error) as error:
        raise CaemError(f"{path} is not valid SubStation ({error}). Mend it, or save it as SubRip.") from None
    return [Cue(event.start / 1000, event.end / 1000, event.plaintext) for event in events if event.is_text]
