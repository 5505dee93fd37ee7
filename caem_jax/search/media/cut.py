"""Cuts part of a video as an MP4 file with H.264 and AAC, which browsers, phones and editors all play, or as a JPEG."""

import fractions
import io
import itertools
import math
import os
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, import_extra
from caem_jax.search.media.sound import Mixer, sound_frames
from caem_jax.video.source import FALLBACK_RATE, BrokenVideo, Source, open_video

_TICK = fractions.Fraction(1, 90_000)
_BT_709 = 1
_LIMITED_RANGE = 1
_SAMPLE_RATE = 48_000
_SOUND_LAG = 1.0  # Seconds by which the sound may be stored behind the picture.
_BROWSER_CODECS = {
    ".mp4": {"h264", "aac", "mp3", "mp3float"},
    ".webm": {"vp8", "vp9", "opus", "vorbis"},
    ".mp3": {"mp3", "mp3float"},
    ".wav": {"pcm_s16le"},
    ".flac": {"flac"},
}


def plays_in_browsers(path: files.PathLike) -> bool:
    """Whether the common browsers all play this file as it is, with a clock that agrees with ours."""
    with open_video(path) as source:
        suffix = source.path.suffix.lower().replace(".m4v", ".mp4").replace(".m4a", ".mp4")
        container = source.container
        codecs = {stream.codec_context.name for stream in (source.picture, source.sound) if stream is not None}
        return (
            suffix[1:] in container.format.name.split(",")
            and codecs <= _BROWSER_CODECS.get(suffix, set())
            and (not source.picture or source.picture.codec_context.pix_fmt in ("yuv420p", "yuvj420p"))
            and max(len(container.streams.video), len(container.streams.audio)) == 1
            and abs(container.start_time or 0) < 100_000
        )


def comment_of(path: files.PathLike) -> str:
    with open_video(path) as source:
        return source.container.metadata.get("comment", "")


def write_clip(
    video: files.PathLike,
    output: files.PathLike,
    start: float = 0.0,
    end: float = math.inf,
    max_height: int | None = None,
    comment: str = "",
) -> None:
    """Writes the seconds from `start` to `end`, upright and with their sound.

    The clip is encoded anew, so it begins with the frame that is on screen at `start`, not at a key frame.
    """
    if not 0 <= start < end:
        raise CaemError(f"A clip must start at 0 s or later and end after that, unlike {start:g} to {end:g} s.")
    av = import_extra("av", "video", "Writing video")
    with (
        open_video(video) as source,
        files.atomic_local_file(output) as partial,
        av.open("file:" + os.fspath(partial), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = comment
        if source.picture is None:
            _write_sound(source, _Sound(container, start, end), end)
            return
        picture = _Picture(container, source, start, end, max_height)
        sound = _Sound(container, start, end) if source.sound else None
        for time, frame in source.deinterlaced_frames(start):
            if isinstance(frame, av.VideoFrame):
                picture.add(time, frame)
                if time > end + _SOUND_LAG:
                    break
            elif sound:
                sound.add(time, frame)
                if picture.has_begun:
                    sound.write()
        picture.finish()
        if sound:
            sound.finish()


def _write_sound(source: Source, sound: "_Sound", end: float) -> None:
    for time, frame in itertools.takewhile(lambda timed: timed[0] < end, sound_frames(source)):
        sound.add(time, frame)
        sound.write()
    if not sound.placed:
        raise BrokenVideo(f"{source.path} ends at {source.end(0):.1f} s. Give a start before that.")
    sound.finish()


class _Picture:
    """Each frame is written once the next one tells how long it stays on screen."""

    def __init__(self, container: Any, source: Source, start: float, end: float, max_height: int | None) -> None:
        self._av = import_extra("av", "video", "Writing video")
        self._container = container
        self._source = source
        self._start = start
        self._end = end
        self._max_height = max_height or math.inf
        rate = source.picture.guessed_rate or FALLBACK_RATE
        self._stream = container.add_stream("libx264", rate, options={"preset": "veryfast", "crf": "20", "bf": "0"})
        self._stream.time_base = self._stream.codec_context.time_base = _TICK
        self._shown: Any = None
        self._shape = (0.0, 0.0)
        self._latest = 0.0
        self._written = 0
        self._lengths: dict[int, int] = {}
        self.has_begun = False

    def add(self, time: float, frame: Any) -> None:
        if self._shown is not None:
            self._show_until(time)
        self._shown = frame
        self._latest = time

    def finish(self) -> None:
        last = self._source.end(self._latest + self._source.shown_for(self._shown))
        self._show_until(last)
        if not self.has_begun:
            raise BrokenVideo(f"{self._source.path} ends at {last:.1f} s. Give a start before that.")
        self._mux(None)

    def _show_until(self, time: float) -> None:
        until = round((min(time, self._end) - self._start) / _TICK)
        if until <= self._written:
            return
        if not self.has_begun:
            self._begin(self._shown)
        frame = self._shown
        codec = self._stream.codec_context
        if not self._source.is_plain(frame) or self._source.shape(frame) != self._shape:
            # A picture that changes its shape gets black bars.
            pad = import_extra("PIL.ImageOps", "video", "Writing video").pad
            image = pad(self._source.upright(frame, codec.height), (codec.width, codec.height))
            frame = self._av.VideoFrame.from_image(image)
        frame = frame.reformat(codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        frame.pts = self._written
        frame.time_base = _TICK
        frame.pict_type = self._av.video.frame.PictureType.NONE
        self._lengths[self._written] = until - self._written
        self._written = until
        self._mux(frame)

    def _begin(self, frame: Any) -> None:
        self._shape = self._source.shape(frame)
        scale = min(1.0, self._max_height / self._shape[1])
        codec = self._stream.codec_context
        # H.264 needs even sides.
        codec.width, codec.height = (max(2 * round(side * scale / 2), 2) for side in self._shape)
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _BT_709
        codec.color_range = _LIMITED_RANGE
        is_converted = self._source.converts_colours(frame)
        codec.color_primaries = _BT_709 if is_converted else frame.color_primaries
        codec.color_trc = _BT_709 if is_converted else frame.color_trc
        self.has_begun = True

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._lengths.pop(packet.pts)
            self._container.mux(packet)


class _Sound:
    """Encodes the sound between two times."""

    def __init__(self, container: Any, start: float, end: float) -> None:
        self._av = import_extra("av", "video", "Writing video")
        self._container = container
        self._limit = (end - start) * _SAMPLE_RATE
        self._stream = container.add_stream("aac", _SAMPLE_RATE, layout="stereo")
        self._mixer = Mixer("stereo", _SAMPLE_RATE, start)
        self._waiting: list[Any] = []
        self.placed = 0

    def add(self, time: float, frame: Any) -> None:
        for samples in self._mixer.place(time, frame):
            room = self._limit - self.placed
            if room < 1:
                break
            if count := int(min(samples.shape[1], room)):
                part = self._av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[:, :count]), "fltp", "stereo")
                part.sample_rate = _SAMPLE_RATE
                part.pts = self.placed
                part.time_base = fractions.Fraction(1, _SAMPLE_RATE)
                self._waiting += self._stream.encode(part)
                self.placed += count

    def write(self) -> None:
        """Sound waits for the first picture, whose size the file's header needs."""
        self._container.mux(self._waiting)
        self._waiting.clear()

    def finish(self) -> None:
        self._container.mux(self._waiting + self._stream.encode(None))


def thumbnail(path: files.PathLike, seconds: float, height: int = 180) -> bytes:
    """The frame on screen at `seconds`, as a JPEG."""
    with open_video(path) as source:
        shown = None
        for time, frame in source.frames(seconds):
            if time > seconds and shown is not None:
                break
            shown = frame
        full_width, full_height = source.shape(shown)
        image = source.upright(shown, 4 * height).resize((max(round(height * full_width / full_height), 1), height))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
