"""Parts of videos, one after another, as a timeline that an editor opens. The videos are linked, not copied."""

import fractions
import functools
import logging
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
_USUAL_RATES = (24, 25, 30, 50, 60)
_NTSC_RATES = tuple(fractions.Fraction(1000 * rate, 1001) for rate in (24, 30, 60))
_DROP_RATES = _NTSC_RATES[1:]


class Clip(NamedTuple):
    file: files.PathLike
    start: float  # seconds, as a player shows them
    end: float
    name: str
    note: str = ""


class _Media(NamedTuple):
    url: str
    name: str
    rate: fractions.Fraction
    first: int  # the frames from midnight to its start timecode
    frames: int  # 0 if the file does not say
    drops_frames: bool
    has_sound: bool
    size: tuple[int, int]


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
        rate = fractions.Fraction(source.picture.guessed_rate or FALLBACK_RATE)
        holders = (source.picture, source.container, *source.container.streams)
        tags = (value for own in holders for name, value in own.metadata.items() if name.lower() == "timecode")
        timecode = re.fullmatch(r"(\d+):(\d+):(\d+)([:;.])(\d+)", next(tags, ""))
        drops_frames = timecode is not None and timecode[4] != ":" and rate in _DROP_RATES
        hours, minutes, seconds, frames = map(int, timecode.group(1, 2, 3, 5)) if timecode else (0, 0, 0, 0)
        minutes += 60 * hours
        # Drop-frame timecode skips two of every 30 numbers at each minute that is not a tenth one.
        skipped = drops_frames * round(rate / 15) * (minutes - minutes // 10)
        return _Media(
            url=os.fspath(file) if files.is_remote(file) else pathlib.Path(source.path).as_uri(),
            name=_one_line(files.shown(source.path.name)),
            rate=rate,
            first=(60 * minutes + seconds) * round(rate) + frames - skipped,
            frames=max(round((source.container.duration or 0) / 1e6 * rate), 0),
            drops_frames=drops_frames,
            has_sound=source.sound is not None,
            size=(source.picture.codec_context.width, source.picture.codec_context.height),
        )


def _cut(clip: Clip, media: _Media) -> _Cut:
    stop = round(clip.end * media.rate)
    stop = max(min(stop, media.frames or stop), 1)
    start = min(round(clip.start * media.rate), stop - 1)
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
        sound.append(clip.clone() if media.has_sound else schema.Gap(duration=clip.duration()))
        if note:
            clip.markers.append(schema.Marker(note, _range(first, 1, media.rate)))
        picture.append(clip)
    return library().adapters.write_to_string(schema.Timeline(_TITLE, [picture, sound]))


def _as_edl(cuts: Sequence[_Cut]) -> str:
    """An EDL has one kind of timecode, which is that of the first video. The others' are converted to it."""
    # Timecode that drops no frames counts whole seconds. The adapter drops frames at any other rate.
    rates = [cut.media.rate if cut.media.drops_frames else max(round(cut.media.rate), 1) for cut in cuts]
    rate = next((own for own in rates if own in _USUAL_RATES + _DROP_RATES), 30)
    if set(rates) - {rate}:
        logger.warning("This EDL counts %.4g frames a second, unlike some videos. .otio and .fcpxml are exact.", rate)
    heading = f"TITLE: {_TITLE}\nFCM: {'DROP' if rate in _DROP_RATES else 'NON-DROP'} FRAME\n\n"
    if not cuts:
        return heading
    schema = library().schema
    track = schema.Track()
    for cut, own_rate in zip(cuts, rates, strict=True):
        span = _range(round(cut.first * rate / own_rate), max(round(cut.frames * rate / own_rate), 1), rate)
        details = {"reel": "AX", "comments": [f"COMMENT: {text}" for text in (cut.name, cut.note) if text]}
        # Editors find a file by the clip's name.
        track.append(schema.Clip(cut.media.name, schema.ExternalReference(cut.media.url), span, {"cmx_3600": details}))
    events = library().adapters.write_to_string(schema.Timeline(tracks=[track]), "cmx_3600", rate=float(rate))
    channels = ("AA/V " if cut.media.has_sound else "V    " for cut in cuts)  # The adapter writes no sound.
    return heading + re.sub(r"(?m)^(\d+  AX +)V    ", lambda event: event[1] + next(channels), events)


def _as_fcpxml(cuts: Sequence[_Cut]) -> str:
    """Not by OpenTimelineIO's adapter, which knows few frame rates, not 29.97, and fails at an apostrophe."""

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})

    def add_format(name: str, rate: fractions.Fraction, size: tuple[int, int]) -> None:
        add(resources, "format", id=name, frameDuration=f"{1 / rate}s", width=size[0], height=size[1])

    leader = next((cut.media for cut in cuts if cut.media.rate in _USUAL_RATES + _NTSC_RATES), None)
    rate = leader.rate if leader else fractions.Fraction(30)
    root = ElementTree.Element("fcpxml", version="1.8")
    resources = add(root, "resources")
    add_format("timeline", rate, leader.size if leader else (1920, 1080))
    numbers = {media: number for number, media in enumerate(dict.fromkeys(cut.media for cut in cuts))}
    for media, number in numbers.items():
        add_format(f"format{number}", media.rate, media.size)
        frames = media.frames or max(cut.first + cut.frames for cut in cuts if cut.media == media) - media.first
        times = {"start": f"{media.first / media.rate}s", "duration": f"{frames / media.rate}s"}
        tracks = {"format": f"format{number}", "hasVideo": 1, "hasAudio": int(media.has_sound)}
        add(resources, "asset", id=f"video{number}", name=media.name, src=media.url, **times, **tracks)
    project = add(add(add(root, "library"), "event", name="caem-jax"), "project", name=_TITLE)
    spine = add(add(project, "sequence", format="timeline"), "spine")
    offset = fractions.Fraction(0)
    for media, first, frames, name, note in cuts:
        length = max(frames * rate // media.rate, 1) / rate  # A cut must fall between two of the timeline's frames.
        times = {"offset": f"{offset}s", "start": f"{first / media.rate}s", "duration": f"{length}s"}
        counting = "DF" if media.drops_frames else "NDF"
        clip = add(spine, "asset-clip", ref=f"video{numbers[media]}", name=name, tcFormat=counting, **times)
        if note:
            add(clip, "marker", start=times["start"], duration=f"{1 / media.rate}s", value=note)
        offset += length
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE fcpxml>\n{ElementTree.tostring(root, "unicode")}\n'
