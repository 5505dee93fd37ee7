"""What is said in a video, from a subtitle file beside it or from a stream inside it.

Cues come in the order of their starts, each as one line of text that lasts for some time. They may overlap.
"""

import collections
import contextlib
import functools
import itertools
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, argument, import_extra, printable
from caem_jax.readers import text
from caem_jax.readers.cues import Cue, parse, words_of
from caem_jax.readers.fields import SOUND_SUFFIXES, VIDEO_SUFFIXES
from caem_jax.video.source import BrokenVideo, UnreadableFile, decoding, open_video

logger = logging.getLogger(__name__)

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa", ".smi", ".sami", ".sbv", ".sub", ".ttml", ".dfxp", ".mpl")
_OTHER_SUFFIXES = (".sup", ".scc", ".mcc", ".stl", ".lrc", ".itt", ".usf")  # They are named where they cannot be read.
_DOCUMENTS = (".docx", ".txt")  # as Teams and Whisper save transcripts
_FOLDERS = ("subs", "subtitles")
MAX_BYTES = 32 << 20  # Automatic captions, the wordiest kind, take about half a megabyte an hour.
_UNSTATED_SECONDS = 2.0  # for a cue that does not end after it starts
_ROLLING_GAP = 0.1  # A cue that follows within these seconds may carry over what was on screen.
_OUR_RESULTS = re.compile(r"^NOTE checksum [0-9a-f]{16}", re.MULTILINE)
_PICTURES = (b"\0\0\1\xba", b"PG\0")  # how the subtitles of DVDs and Blu-ray discs begin
_FLASH = 0.1  # Nobody reads a cue this short. It is a step of an animation.
_FEWEST_ROLLS = 3
# What may follow a title in a file's name. Any other number would make it another episode or part.
_LABEL = re.compile(r"[-_. ([](?:\D|\d{3,4}(?:p|x\d{3,4})|4k|[xh]26[45])*")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069]")


class _Screen(NamedTuple):
    start: float
    end: float
    lines: list[str]

    @property
    def is_flash(self) -> bool:
        return self.end - self.start < _FLASH


def files_by_video(folder: files.PathLike) -> dict[str, list[str]]:
    """The subtitle files in a folder and its `Subs`, by their videos' names.

    talk.en.srt is of talk.en.mp4, or else of talk.mp4, or else of the one video such as "talk - 1080p.mp4" that has no
    subtitles under its own name. So are talk_en.srt and Subs/talk/English.srt.
    """
    names = _visible(folder)
    named = collections.defaultdict(list)
    for name in names:
        if name.lower().endswith(VIDEO_SUFFIXES + SOUND_SUFFIXES):
            named[files.folded(name)].append(name)
            named[_stem(name)].append(name)
            if sized := re.fullmatch(r"(.+_recording)_\d+x\d+", _stem(name)):  # Zoom's, which lies beside other views
                named[sized[1]].append(name)
    titles = {name: _stem(name) for name in names}
    for inner in (name for name in names if name.lower() in _FOLDERS):
        for name in _visible(os.path.join(folder, inner)):
            titles[os.path.join(inner, name)] = _stem(name)
            for deeper in _visible(os.path.join(folder, inner, name)):
                titles[os.path.join(inner, name, deeper)] = files.folded(name)
    found = collections.defaultdict(list)
    left = []
    for name in sorted(filter(_is_subtitle_name, titles), key=len):
        stem = titles[name]
        while "." in stem and stem not in named:
            stem = stem.rpartition(".")[0]
        for video in named.get(stem, ()):
            found[video].append(os.path.join(folder, name))
        if stem not in named:
            left.append(name)
    fitting = collections.defaultdict(set)
    for video in {video for videos in named.values() for video in videos} - found.keys():
        for title in _without_labels(_stem(video)):
            fitting[title].add(video)
    for name in left:
        # Only one of the two names may lose words, or "week one" would fit "week two".
        stem = titles[name]
        own = [title for title in _without_labels(stem) if title in named or f"{stem}.".startswith(f"{title}.")]
        videos = next((fitting[title] for title in own if title in fitting), set())
        if len(videos) == 1:
            found[min(videos)].append(os.path.join(folder, name))
    return found


def unpaired(folder: str, paths: Iterable[str]) -> dict[str, str]:
    """What to tell of each file, among these relative paths, that may hold a video's words and is not read."""
    paths = list(paths)
    by_video = functools.cache(files_by_video)
    paired = functools.cache(lambda place: set(itertools.chain(*by_video(place).values())))
    videos = {_stem(path): path for path in paths if path.lower().endswith(VIDEO_SUFFIXES + SOUND_SUFFIXES)}
    problems = {}
    for path in paths:
        if _is_subtitle_name(path):
            file = files.Path(folder) / path
            if not any(os.fspath(file) in paired(place) for place in file.parents[: min(path.count("/") + 1, 3)]):
                problems[path] = printable(
                    f"{file} fits no single video. To have it searched, put it beside its video and name it after that."
                )
        elif path.lower().endswith(_DOCUMENTS) and _stem(path) in videos:
            video = files.Path(folder) / videos[_stem(path)]
            if video.name not in by_video(video.parent):
                problems[path] = printable(
                    f"{files.Path(folder) / path} is not read. If it is a transcript, save it as WebVTT or SubRip."
                )
    return problems


def _visible(folder: files.PathLike) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:  # The search for videos names a folder that cannot be read.
        return []


def _is_subtitle_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _OTHER_SUFFIXES)


def _stem(name: str) -> str:
    return files.folded(os.path.splitext(name)[0])


def _without_labels(stem: str) -> list[str]:
    """The longest first."""
    return [stem, *(stem[:end] for end in range(len(stem) - 1, 0, -1) if _LABEL.fullmatch(stem, end))]


def is_forced(track: str) -> bool:
    """Whether its name says that it holds only signs and foreign lines, and so not what is said."""
    return re.search(r"[-_., ([]forced[])]?(\.[\w-]+){0,2}$", track, re.IGNORECASE) is not None


def within(cues: Iterable[Cue], duration: float) -> list[Cue]:
    return [cue._replace(end=min(cue.end, duration)) for cue in cues if cue.start < duration]


def read_tracks(
    video: files.PathLike, beside: Sequence[str], duration: float, encoding: str = ""
) -> tuple[dict[str, list[Cue]], dict[str, str]]:
    """The cues of the files and then of the streams, with forced ones last, and why any file cannot be read.

    Both are by name, which for a file is its path as given.
    """
    tracks = {}
    problems = {}
    for file in beside:
        try:
            tracks[file] = read_file(file, duration, encoding)
        except CaemError as error:
            problems[file] = printable(error)
    try:
        tracks |= _streams(video)
    except UnreadableFile as error:
        problems[os.fspath(video)] = printable(error)
    except BrokenVideo:  # The picture's pass names a damaged file.
        pass
    return {name: cues for name in sorted(tracks, key=is_forced) if (cues := within(tracks[name], duration))}, problems


def read_file(path: files.PathLike, duration: float = math.inf, encoding: str = "") -> list[Cue]:
    """The cues of a subtitle file, for a video of that duration. `encoding` replaces the guess, unless it is UTF."""
    place = files.absolute(path)
    read = _read_text(place, encoding)
    if _OUR_RESULTS.search(read.content):  # Players load them from beside a video, but they are not what is said.
        return []
    skipped: list[str] = []
    cues = _as_said(parse(place, read.content, skipped.append))
    if skipped and not cues:
        raise CaemError(skipped[0])
    if cues and cues[0].start >= duration > 0:
        raise CaemError(
            f"{place} begins at {cues[0].start:.0f} s, after its video has ended at {duration:.0f} s. "
            "Check that it belongs to that video, and that its times count from the video's start."
        )
    if skipped:
        logger.warning("%s Cues that are skipped for this: %d.", skipped[0], len(skipped))
    if read.notes and not encoding:
        logger.warning(
            "%s is read as %s. If that garbles it, give %s.", place, read.encoding, argument("subtitle_encoding")
        )
    if damaged := read.content.count("\ufffd"):
        logger.warning("%s has signs that are not %s, and are lost: %d.", place, read.encoding, damaged)
    return cues


def _read_text(place: files.Path, encoding: str) -> text.TextFile:
    try:
        with place.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CaemError(f"{place} cannot be read ({error.strerror}). Check the drive and the permissions.") from error
    if not content:
        raise CaemError(f"{place} is empty. Check that it was saved or downloaded whole.")
    if content.startswith(_PICTURES):
        raise CaemError(f"{place} holds pictures of text. Convert it to SubRip with OCR, or transcribe the video.")
    if len(content) > MAX_BYTES:
        raise CaemError(
            f"{place} is larger than the limit of {MAX_BYTES >> 20} MB for subtitles. "
            "Check that it is the right file, or save its text alone as SubRip."
        )
    if b"/ttml" not in content:  # It begins as a web page may.
        text.refuse_other_formats(place, content)
    return text.decode(place, content, encoding, errors="replace")


def _streams(video: files.PathLike) -> dict[str, list[Cue]]:
    """The cues of each subtitle stream that has text. Those of DVDs and Blu-ray discs are pictures, and have none."""
    av = import_extra("av", "video", "Reading video")
    with open_video(video) as source, decoding(source.path):
        container = source.container
        known = (stream for stream in container.streams.subtitles if stream.codec_context)
        shown: dict[Any, list[Cue]] = {stream: [] for stream in known if stream.codec_context.codec.text_sub}
        if not shown:
            if container.streams.subtitles:
                logger.warning("The subtitles in %s are pictures, and are not read.", source.path)
            return {}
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
        return {_name_of(stream): _as_said(cues) for stream, cues in shown.items()}


def _name_of(stream: Any) -> str:
    forced = "forced" if stream.disposition & type(stream.disposition).forced else None
    return ", ".join(filter(None, [f"stream {stream.index}", stream.language, stream.metadata.get("title"), forced]))


def has_sound(video: files.PathLike) -> bool:
    """Whether there is a track of sound that can be decoded. It may be silent."""
    with contextlib.suppress(BrokenVideo), open_video(video) as source:  # The picture's pass names a damaged file.
        return source.sound is not None
    return False


def _cues_of(packet: Any, origin: float) -> list[Cue]:
    from pysubs2 import SSAEvent

    if packet.pts is None:
        return []
    start = float(packet.pts * packet.time_base) - origin
    end = start + float((packet.duration or 0) * packet.time_base)
    events = [event.ass.decode(errors="replace").split(",", 8)[-1] for event in packet.decode()]
    return [Cue(round(start, 3), round(end, 3), words_of(SSAEvent(text=event))) for event in events]


def _as_said(shown: Iterable[Cue]) -> list[Cue]:
    """Each line once, from when it first shows. Automatic captions repeat a line as it grows and as it rolls up.

    People repeat themselves too, so a line counts as carried over only in a track that does so throughout.
    """
    screens = []
    for start, end, words in sorted(shown, key=lambda cue: cue.start):
        lines = [" ".join(line.split()) for line in _INVISIBLE.sub("", words).splitlines() if line.strip()]
        end = end if end > start else start + _UNSTATED_SECONDS
        if lines and end > 0:
            screens.append(_Screen(max(start, 0.0), end, lines))
    steps = list(itertools.pairwise([_Screen(-math.inf, -math.inf, []), *screens]))
    rolls = sum(bool(_carried_over(*step)) and (step[0].lines != step[1].lines or step[1].is_flash) for step in steps)
    is_rolling = rolls >= max(_FEWEST_ROLLS, len(steps) / 3)
    said: list[Cue] = []
    for before, now in steps:
        is_layer = now.lines == before.lines and (now.start < before.end - _ROLLING_GAP or now.is_flash)
        carried = _carried_over(before, now) if is_rolling or is_layer else 0
        new = now.lines[carried:]
        if carried:
            grown = said[-1].text + now.lines[carried - 1].removeprefix(before.lines[-1])
            said[-1] = Cue(said[-1].start, said[-1].end if new else max(said[-1].end, now.end), grown)
        if new:
            said.append(Cue(now.start, now.end, " ".join(new)))
    return said


def _carried_over(before: _Screen, now: _Screen) -> int:
    """How many of the first lines are the last of those before. The very last may have gained words."""
    if now.start > before.end + _ROLLING_GAP:
        return 0
    for count in range(min(len(before.lines), len(now.lines)), 0, -1):
        *whole, last = before.lines[-count:]
        if f"{now.lines[count - 1]} ".startswith(f"{last} ") and whole == now.lines[: count - 1]:
            return count
    return 0
