"""Parts of videos, one after another, as a timeline that an editor opens. The videos are linked, not copied."""

import fractions
import functools
import logging
import math
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from caem_jax import files
from caem_jax.errors import import_extra
from caem_jax.storage.outputs import SEAL, sealed
from caem_jax.video.source import FALLBACK_RATE, open_video

logger = logging.getLogger(__name__)

SUFFIXES = (".otio", ".edl", ".fcpxml")
_TITLE = f"Moments {SEAL}"
_NTSC = fractions.Fraction(1000, 1001)
_USUAL_SIZE = (1920, 1080)
_USUAL_RATES = (*map(fractions.Fraction, (24, 25, 30, 50, 60)), *(rate * _NTSC for rate in (24, 30, 60)))


class Clip(NamedTuple):
    """One part of a video on a timeline."""

    file: files.PathLike
    start: float  # seconds, as a player shows them
    end: float
    name: str
    note: str = ""


class _Counting(NamedTuple):
    """How timecode numbers the frames of a rate."""

    rate: fractions.Fraction
    drops_frames: bool = False

    @property
    def base(self) -> int:
        """The frames in a second of timecode. As in FFmpeg, a half is rounded up."""
        return max(int(self.rate + 0.5), 1)

    @property
    def usual_rate(self) -> fractions.Fraction | None:
        """Files also spell 30000/1001 as 2997/100."""
        return next((rate for rate in _USUAL_RATES if math.isclose(rate, self.rate, rel_tol=1e-5)), None)

    def frame_at(self, timecode: fractions.Fraction) -> int:
        """The frames from midnight to a timecode, which is given as the seconds that it reads."""
        minutes = timecode // 60
        # Drop-frame timecode skips two of every 30 numbers at each minute that is not a tenth one.
        skipped = self.base // 15 * (minutes - minutes // 10) if self.drops_frames else 0
        return round(timecode * self.base) - skipped


class _Media(NamedTuple):
    url: str
    name: str
    counting: _Counting
    timecode: fractions.Fraction  # of its first frame
    frames: int  # 0 if the file does not say
    has_picture: bool
    has_sound: bool
    size: tuple[int, int]  # on screen

    @property
    def rate(self) -> fractions.Fraction:
        return self.counting.rate

    @property
    def first(self) -> int:
        return self.counting.frame_at(self.timecode)


class _Cut(NamedTuple):
    media: _Media
    first: int  # in the media's frames from midnight
    frames: int
    name: str
    note: str


def library() -> Any:
    import_extra("otio_cmx3600_adapter", "video", "Writing a timeline")
    return import_extra("opentimelineio", "video", "Writing a timeline")


def as_timeline(clips: Sequence[Clip], suffix: str) -> str:
    """The content of a file with one of the `SUFFIXES`. A video that cannot be opened is a `BrokenVideo`."""
    media_of = functools.cache(_media)
    cuts = [_cut(clip, media_of(os.fspath(clip.file))) for clip in clips]
    writer = {".otio": _as_otio, ".edl": _as_edl, ".fcpxml": _as_fcpxml}[suffix.lower()]
    return sealed(writer(cuts))


def _one_line(text: str) -> str:
    """Without what would end a line of an EDL, or what XML cannot hold."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", text).strip()


def _media(file: files.PathLike) -> _Media:
    with open_video(file) as source:
        rate = fractions.Fraction((source.picture and source.picture.guessed_rate) or FALLBACK_RATE)
        holders = (source.picture or source.sound, source.container, *source.container.streams)
        tags = (value for own in holders for name, value in own.metadata.items() if name.lower() == "timecode")
        timecode = re.fullmatch(r"(\d+):(\d+):(\d+)([:;.])(\d+)", next(tags, ""))
        hours, minutes, seconds, frames = map(int, timecode.group(1, 2, 3, 5)) if timecode else (0, 0, 0, 0)
        base = _Counting(rate).base
        # Only a frame tells how it is turned.
        width, height = source.shape(next(source.frames())[1]) if source.picture else _USUAL_SIZE
        return _Media(
            url=os.fspath(file) if files.is_remote(file) else pathlib.Path(source.path).as_uri(),
            name=_one_line(files.shown(source.path.name)),
            counting=_Counting(rate, drops_frames=timecode is not None and timecode[4] != ":" and base % 30 == 0),
            timecode=3600 * hours + 60 * minutes + seconds + fractions.Fraction(frames, base),
            frames=max(round((source.container.duration or 0) / 1e6 * rate), 0),
            has_picture=source.picture is not None,
            has_sound=source.sound is not None,
            size=(round(width), round(height)),
        )


def _cut(clip: Clip, media: _Media) -> _Cut:
    stop = round(fractions.Fraction(clip.end) * media.rate)
    stop = max(min(stop, media.frames or stop), 1)
    start = min(round(fractions.Fraction(max(clip.start, 0)) * media.rate), stop - 1)
    return _Cut(media, media.first + start, stop - start, _one_line(clip.name), _one_line(clip.note))


def _range(first: float, frames: float, rate: float | fractions.Fraction) -> Any:
    time = library().opentime
    return time.TimeRange(time.RationalTime(first, float(rate)), time.RationalTime(frames, float(rate)))


def _as_otio(cuts: Sequence[_Cut]) -> str:
    schema = library().schema
    picture = schema.Track("Picture", kind=schema.TrackKind.Video)
    sound = schema.Track("Sound", kind=schema.TrackKind.Audio)
    for media, first, frames, name, note in cuts:
        whole = _range(media.first, media.frames, media.rate) if media.frames else None
        clip = schema.Clip(name, schema.ExternalReference(media.url, whole), _range(first, frames, media.rate))
        copy = clip.clone() if media.has_picture and media.has_sound else schema.Gap(duration=clip.duration())
        if note:
            clip.markers.append(schema.Marker(note, _range(first, 1, media.rate)))
        picture.append(clip if media.has_picture else copy)
        sound.append(copy if media.has_picture else clip)
    return library().adapters.write_to_string(schema.Timeline(_TITLE, [picture, sound]))


def _leader(cuts: Sequence[_Cut]) -> tuple[_Counting, tuple[int, int]]:
    """The timeline's own timecode and size, which are those of the first video with a usual rate."""
    for media, *_ in cuts:
        if media.has_picture and (rate := media.counting.usual_rate):
            return media.counting._replace(rate=rate), media.size
    return _Counting(fractions.Fraction(30)), cuts[0].media.size if cuts else _USUAL_SIZE


def _as_edl(cuts: Sequence[_Cut]) -> str:
    """An EDL has one kind of timecode. A video of another keeps its start timecode, and exact seconds from there."""
    counting, _ = _leader(cuts)

    def counts_alike(own: _Counting) -> bool:
        return bool(own.usual_rate) and (own.base, own.drops_frames) == (counting.base, counting.drops_frames)

    if not all(counts_alike(cut.media.counting) for cut in cuts):
        message = "This EDL counts %.4g frames a second, unlike some videos. .otio and .fcpxml are exact."
        logger.warning(message, counting.rate)
    heading = f"TITLE: {_TITLE}\nFCM: {'DROP' if counting.drops_frames else 'NON-DROP'} FRAME\n\n"
    if not cuts:
        return heading
    rate = counting.base * (_NTSC if counting.drops_frames else 1)  # By this the adapter knows whether to drop frames.
    schema = library().schema
    track = schema.Track()
    for cut in cuts:
        scale = 1 if counts_alike(cut.media.counting) else counting.rate / cut.media.rate
        start = (cut.first - cut.media.first) * scale
        frames = max(round(start + cut.frames * scale) - round(start), 1)
        span = _range(counting.frame_at(cut.media.timecode) + round(start), frames, rate)
        details = {"reel": "AX", "comments": [f"COMMENT: {text}" for text in (cut.name, cut.note) if text]}
        # Editors find a file by the clip's name.
        track.append(schema.Clip(cut.media.name, schema.ExternalReference(cut.media.url), span, {"cmx_3600": details}))
    events = library().adapters.write_to_string(schema.Timeline(tracks=[track]), "cmx_3600", rate=float(rate))
    kinds = {(True, True): "AA/V ", (True, False): "V    ", (False, True): "AA   "}  # The adapter writes no sound.
    channels = (kinds[cut.media.has_picture, cut.media.has_sound] for cut in cuts)
    return heading + re.sub(r"(?m)^(\d+  AX +)V    ", lambda event: event[1] + next(channels), events)


def _as_fcpxml(cuts: Sequence[_Cut]) -> str:
    """Not by OpenTimelineIO's adapter, which knows few frame rates, not 29.97, and fails at an apostrophe."""

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})

    def add_format(name: str, rate: fractions.Fraction, size: tuple[int, int]) -> None:
        add(resources, "format", id=name, frameDuration=f"{1 / rate}s", width=size[0], height=size[1])

    counting, size = _leader(cuts)
    rate = counting.rate
    root = ElementTree.Element("fcpxml", version="1.8")
    resources = add(root, "resources")
    add_format("timeline", rate, size)
    numbers = {media: number for number, media in enumerate(dict.fromkeys(cut.media for cut in cuts))}
    for media, number in numbers.items():
        add_format(f"format{number}", media.rate, media.size)
        frames = media.frames or max(cut.first + cut.frames for cut in cuts if cut.media == media) - media.first
        times = {"start": f"{media.first / media.rate}s", "duration": f"{frames / media.rate}s"}
        tracks = {"format": f"format{number}", "hasVideo": int(media.has_picture), "hasAudio": int(media.has_sound)}
        add(resources, "asset", id=f"video{number}", name=media.name, src=media.url, **times, **tracks)
    project = add(add(add(root, "library"), "event", name="caem-jax"), "project", name=_TITLE)
    spine = add(add(project, "sequence", format="timeline"), "spine")
    offset = fractions.Fraction(0)
    for media, first, frames, name, note in cuts:
        length = max(frames * rate // media.rate, 1) / rate  # A cut must fall between two of the timeline's frames.
        times = {"offset": f"{offset}s", "start": f"{first / media.rate}s", "duration": f"{length}s"}
        mode = "DF" if media.counting.drops_frames else "NDF"
        clip = add(spine, "asset-clip", ref=f"video{numbers[media]}", name=name, tcFormat=mode, **times)
        if note:
            add(clip, "marker", start=times["start"], duration=f"{1 / media.rate}s", value=note)
        offset += length
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE fcpxml>\n{ElementTree.tostring(root, "unicode")}\n'
