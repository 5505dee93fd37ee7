"""What is said in a video, from a subtitle file beside it or from a stream inside it.

Cues come in the order of their starts, each as one line of text that lasts for some time. They may overlap.
"""

import collections
import html
import logging
import math
import os
import re
from collections.abc import Iterable
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError, import_extra
from caem_jax.readers import text
from caem_jax.readers.cues import Cue, parse
from caem_jax.readers.fields import VIDEO_SUFFIXES
from caem_jax.video.source import decoding, open_video

logger = logging.getLogger(__name__)

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
_FOLDERS = ("subs", "subtitles")
MAX_BYTES = 32 << 20  # Automatic captions, the wordiest kind, take about half a megabyte an hour.
_UNSTATED_SECONDS = 2.0  # for a cue that does not end after it starts
_ROLLING_GAP = 0.1  # A cue that follows within these seconds may carry over what was on screen.
_OUR_RESULTS = re.compile(r"^NOTE checksum [0-9a-f]{16}", re.MULTILINE)
_DRAWING = re.compile(rb"\{[^{}]*\\p[1-9]")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069]")


def files_by_video(folder: files.PathLike) -> dict[str, list[str]]:
    """The subtitle files in a folder, by their videos' names. talk.en.srt is of talk.en.mp4, or else talk.mp4."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    videos = collections.defaultdict(list)
    for name in names:
        if name.lower().endswith(VIDEO_SUFFIXES):
            videos[files.folded(name)].append(name)
            videos[files.folded(os.path.splitext(name)[0])].append(name)
    for inner in [name for name in names if name.lower() in _FOLDERS and os.path.isdir(os.path.join(folder, name))]:
        names += sorted(os.path.join(inner, name) for name in os.listdir(os.path.join(folder, inner)))
    found = collections.defaultdict(list)
    for name in sorted((name for name in names if name.lower().endswith(SUFFIXES)), key=len):
        stem = files.folded(os.path.basename(name))
        while "." in stem and stem not in videos:
            stem = stem.rpartition(".")[0]
        for video in videos.get(stem, ()):
            found[video].append(os.path.join(folder, name))
    return found


def within(cues: Iterable[Cue], duration: float) -> list[Cue]:
    return [cue._replace(end=min(cue.end, duration)) for cue in cues if cue.start < duration]


def read_file(path: files.PathLike, duration: float = math.inf) -> list[Cue]:
    """The cues of a SubRip, WebVTT or SubStation file in any common encoding, for a video of that duration."""
    place = files.absolute(path)
    try:
        text.require_file(place)
        if files.size(place) > MAX_BYTES:
            raise CaemError(
                f"{place} is larger than the limit of {MAX_BYTES >> 20} MB for subtitles. "
                "Check that it is the right file, or save its text alone as SubRip."
            )
        read = text.read_text(place)
    except OSError as error:
        raise CaemError(f"{place} cannot be read ({error.strerror}). Check the drive and the permissions.") from error
    if _OUR_RESULTS.search(read.content):  # Players load them from beside a video, but they are not what is said.
        return []
    if read.notes:
        logger.warning("%s is read as %s. If that garbles it, save it as UTF-8.", place, read.encoding)
    cues = _as_said(parse(place, read.content))
    if cues and cues[0].start >= duration > 0:
        raise CaemError(
            f"{place} begins at {cues[0].start:.0f} s, after its video has ended at {duration:.0f} s. "
            "Check that it belongs to that video, and that its times count from the video's start."
        )
    return cues


def embedded(video: files.PathLike) -> list[list[Cue]]:
    """The cues of each subtitle stream that has text. Those of DVDs and Blu-ray discs are pictures, and have none."""
    av = import_extra("av", "video", "Reading video")
    with open_video(video) as source, decoding(source.path):
        container = source.container
        shown: dict[Any, list[Cue]] = {stream: [] for stream in container.streams.subtitles if _has_text(stream)}
        if not shown:
            return []
        for stream in set(container.streams) - set(shown):
            stream.discard = av.stream.Discard.all  # An MP4 file's picture is then not even read.
        origin = (container.start_time or 0) / 1e6
        damaged = 0
        for packet in container.demux(*shown):
            try:
                shown[packet.stream] += _cues_of(packet, origin)
            except av.FFmpegError:
                damaged += 1
    if damaged:
        logger.warning("%s: skipped %d subtitles that are damaged or not in UTF-8.", source.path, damaged)
    return [cues for cues in map(_as_said, shown.values()) if cues]


def has_sound(video: files.PathLike) -> bool:
    """Whether there is a track of sound that can be decoded. It may be silent."""
    with open_video(video) as source:
        return source.sound is not None


def _has_text(stream: Any) -> bool:
    return bool(stream.codec_context and stream.codec_context.codec.text_sub)


def _cues_of(packet: Any, origin: float) -> list[Cue]:
    if packet.pts is None:
        return []
    start = float(packet.pts * packet.time_base) - origin
    end = start + float((packet.duration or 0) * packet.time_base)
    events = [event for event in packet.decode() if not _DRAWING.search(event.ass)]
    return [Cue(round(start, 3), round(end, 3), html.unescape(e.dialogue.decode(errors="replace"))) for e in events]


def _as_said(shown: Iterable[Cue]) -> list[Cue]:
    """Each line once, from when it first shows. Automatic captions repeat a line as it grows and as it rolls up."""
    said: list[Cue] = []
    on_screen: list[str] = []
    cleared_at = 0.0
    for cue in sorted(shown, key=lambda cue: cue.start):
        lines = [" ".join(line.split()) for line in _INVISIBLE.sub("", cue.text).splitlines() if line.strip()]
        end = cue.end if cue.end > cue.start else cue.start + _UNSTATED_SECONDS
        if not lines or end <= 0:
            continue
        carried = _carried_over(on_screen, lines) if cue.start <= cleared_at + _ROLLING_GAP else 0
        if carried:
            grown = said[-1].text + lines[carried - 1].removeprefix(on_screen[-1])
            said[-1] = Cue(said[-1].start, said[-1].end if lines[carried:] else max(said[-1].end, end), grown)
        if lines[carried:]:
            said.append(Cue(max(cue.start, 0.0), end, " ".join(lines[carried:])))
        on_screen = lines
        cleared_at = end
    return said


def _carried_over(before: list[str], lines: list[str]) -> int:
    """How many of the first `lines` are the last of those `before`. The very last may have gained words."""
    for count in range(min(len(before), len(lines)), 0, -1):
        if f"{lines[count - 1]} ".startswith(f"{before[-1]} ") and before[-count:-1] == lines[: count - 1]:
            return count
    return 0
