"""Upright frames from a video file: all of it at a steady rate, or the one on screen at a time."""

import contextlib
import io
import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from caem_jax import files
from caem_jax.errors import CaemError, import_extra

logger = logging.getLogger(__name__)

FALLBACK_RATE = 25
# Where a format allows timestamps to start anew, a step further back or forward than these seconds is such a join.
_JOIN_BACK = 0.5
_JOIN_FORWARD = 10.0
# Decoding starts this many seconds early, since sound and reordered frames may be stored ahead of their time.
_LEAD = 2.0


class BrokenVideo(CaemError):
    """This file cannot be read as a video. Others may be."""


@contextlib.contextmanager
def open_video(path: files.PathLike) -> Iterator["Source"]:
    """Opens a file for one pass. A failure to open it, here or in `Source.frames`, is a `BrokenVideo`."""
    av = import_extra("av", "video", "Reading video")
    place = files.absolute(path)
    if place.is_dir():
        raise BrokenVideo(f"{place} is a folder. Give one video file, or search the folder with `caem search`.")
    with contextlib.ExitStack() as stack:
        with _decoding(place):
            # As a file object, so that a name is never taken for a URL or a pattern.
            file = stack.enter_context(place.open("rb"))
            # Before version 19, which needs Python 3.12, PyAV refuses a file whose tags are not UTF-8.
            lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
            container = stack.enter_context(av.open(file, options={"protocol_whitelist": "none"}, **lenient))
            source = Source(place, container)
        yield source


@contextlib.contextmanager
def _decoding(path: files.Path) -> Iterator[None]:
    av = import_extra("av", "video", "Reading video")
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BrokenVideo(f"{path} cannot be decoded ({reason}). Check that it plays, or get it again.") from error


def stated_duration(path: files.PathLike) -> float:
    """The seconds that a file's header promises, or 0. Only decoding tells the truth."""
    try:
        with open_video(path) as source:
            return max((source.container.duration or 0) / 1e6, 0)
    except BrokenVideo:
        return 0.0


class Source:
    """The first picture stream of a file, and its first sound stream if there is one."""

    def __init__(self, path: files.Path, container: Any) -> None:
        self._av = import_extra("av", "video", "Reading video")
        cover = self._av.stream.Disposition.attached_pic
        pictures = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not pictures or pictures[0].codec_context is None:
            raise ValueError("it has no video stream in a known format")
        self.path = path
        self.container = container
        self.picture = pictures[0]
        self.sound = next((stream for stream in container.streams.audio if stream.codec_context), None)
        self.picture.codec_context.thread_type = "AUTO"
        self._may_restart = bool(container.format.flags & self._av.format.Flags.ts_discont.value)
        # A player's clock starts with the first stream to start, which may be the sound.
        self._origin = None if container.start_time is None else container.start_time / 1e6
        self._reached = 0.0
        self._mirrored: bool | None = None

    def frames(self, start: float = 0.0, with_sound: bool = False) -> Iterator[tuple[float, Any]]:
        """Decoded frames with their times in seconds, from a key frame at or before `start`.

        A packet that cannot be decoded is skipped with a note, as a player skips it.
        """
        wanted = {self.picture, self.sound} if with_sound else {self.picture}
        ends = dict.fromkeys(wanted, 0.0)
        pictures = skipped = 0
        with _decoding(self.path):
            for packet in self._from_key_frame(start):
                if packet.stream not in wanted:
                    continue
                try:
                    decoded = packet.decode()
                except self._av.FFmpegError:
                    skipped += packet.stream is self.picture
                    continue
                for frame in decoded:
                    time = self._time_of(frame, packet.stream, ends[packet.stream])
                    if packet.stream is self.picture:
                        pictures += 1
                        ends[self.picture] = time + self.shown_for(frame)
                    else:
                        ends[self.sound] = time + frame.samples / frame.sample_rate
                    yield time, frame
            if pictures <= skipped:
                raise ValueError("most of its frames are damaged" if skipped else "it has no frames")
            self._refuse_if_cut_short(ends[self.picture])
        if skipped:
            logger.warning("%s: skipped %d damaged of %d frames.", self.path, skipped, skipped + pictures)

    def shown_for(self, frame: Any) -> float:
        if frame.duration:
            return float(frame.duration * self.picture.time_base)
        return 1 / float(self.picture.average_rate or FALLBACK_RATE)

    def is_upright(self, frame: Any) -> bool:
        return not frame.rotation and not self._is_mirrored(frame)

    def upright(self, frame: Any) -> Any:
        """The frame as a `PIL.Image`, turned and mirrored as the file asks."""
        with _decoding(self.path):
            image = frame.to_image()
        if self._is_mirrored(frame):
            image = image.transpose(import_extra("PIL.Image", "video", "Reading video").Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True)

    def shape(self, frame: Any) -> tuple[float, float]:
        """The width and height on screen, where the file's pixels may be turned, and need not be square."""
        width = frame.width * float(self.picture.sample_aspect_ratio or 1)
        return (frame.height, width) if abs(frame.rotation) == 90 else (width, frame.height)

    def _is_mirrored(self, frame: Any) -> bool:
        # Asked once: a frame whose side data was read stays in memory until the garbage collector runs.
        if self._mirrored is None:
            matrix = frame.side_data.get("DISPLAYMATRIX")
            self._mirrored = matrix is not None and bool(
                np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0
            )
        return self._mirrored

    def _time_of(self, frame: Any, stream: Any, expected: float) -> float:
        # AVI stores no presentation times, and FFmpeg's guesses at them are out of order where there are B-frames.
        stamp = frame.dts if self.container.format.name == "avi" and stream is self.picture else frame.pts
        if stamp is None:
            return expected
        if self._origin is None:
            self._origin = float(stamp * stream.time_base)
        return float(stamp * stream.time_base) - self._origin

    def _from_key_frame(self, start: float) -> Iterator[Any]:
        if start <= _LEAD or self._origin is None:
            yield from self._packets()
            return
        goal = self._origin + start - _LEAD
        if not self._may_restart:  # Such a file can only be read through, but that is quick without decoding.
            self.container.seek(int(goal / self.picture.time_base), stream=self.picture)
        held: list[Any] = []
        packets = self._packets()
        for packet in packets:
            is_picture = packet.stream is self.picture
            has_arrived = is_picture and (packet.dts is None or packet.dts * packet.time_base > goal)
            if is_picture and packet.is_keyframe and not has_arrived:
                held.clear()
            held.append(packet)
            if has_arrived:
                break
        yield from held
        yield from packets

    def _packets(self) -> Iterator[Any]:
        """Packets in the file's order. The parts of a joined file are moved so that each follows the last."""
        offsets = [0.0]
        parts: dict[Any, int] = {}
        ends: dict[Any, float] = {}
        for packet in self.container.demux():
            stream = packet.stream
            stamp = packet.pts if packet.dts is None else packet.dts
            if stamp is not None:
                time = float(stamp * stream.time_base)
                length = float((packet.duration or 0) * stream.time_base)
                self._reached = max(self._reached, time + length)
                if self._may_restart and stream in (self.picture, self.sound):
                    part = parts.setdefault(stream, len(offsets) - 1)
                    step = time + offsets[part] - ends.get(stream, time + offsets[part])
                    # A long gap in one stream while the other goes on is a pause, not a join.
                    gap = time + offsets[part] - max(ends.values(), default=time)
                    if step < -_JOIN_BACK or gap > _JOIN_FORWARD:
                        part = parts[stream] = part + 1
                        if part == len(offsets):
                            offsets.append(max(ends.values()) - time)
                    ends[stream], shift = time + offsets[part] + length, round(offsets[part] / stream.time_base)
                    packet.dts, packet.pts = (None if t is None else t + shift for t in (packet.dts, packet.pts))
            yield packet

    def _refuse_if_cut_short(self, picture_end: float) -> None:
        if self._may_restart:
            return  # These formats state no length.
        # FFmpeg shortens an AVI file's duration to fit its size, but leaves its count of frames.
        ticks = self.picture.frames if self.container.format.name == "avi" else self.picture.duration
        promises = [
            (picture_end, float((ticks or 0) * self.picture.time_base)),
            (max(self._reached, picture_end), (self.container.duration or 0) / 1e6),
        ]
        for found, stated in promises:
            if found < 0.9 * stated - 1:
                raise ValueError(f"it is cut short: it ends after {found:.1f} of {stated:.1f} s")


# A picture that starts later than this many seconds is black until then. A shorter wait is only the codec's delay.
_LATE_START = 0.5


class FrameReader:
    """Frame k is the one on screen at (k + 0.5) / `rate` seconds. `duration` is known once all are read.

    Example:
        frames = list(caem_jax.FrameReader("clip.mp4", rate=1))
    """

    def __init__(
        self, path: files.PathLike, rate: float, size: tuple[int, int] | None = None, height: int = 90
    ) -> None:
        """Frames are resized to `size` (width, height), or else to `height` with their shape kept."""
        self._pil = import_extra("PIL.Image", "video", "Reading video")
        self.path = files.absolute(path)
        self._rate = rate
        self._size = size
        self._height = height
        self.duration = 0.0

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
        for image in self.pictures():
            size = self._size or (max(round(self._height * image.width / image.height), 1), self._height)
            yield np.asarray(image.resize(size, self._pil.Resampling.BICUBIC))

    def pictures(self) -> Generator[Any, None, None]:
        """The same frames at their full size, as `PIL.Image`s."""
        # Containers may report no frame count or duration, and rates vary, so only frame times are used.
        with open_video(self.path) as source:
            shown = None
            given = 0
            self.duration = 0.0
            for time, coming in source.frames():
                self.duration = max(self.duration, time)
                while (given + 0.5) / self._rate < self.duration:
                    given += 1
                    image = source.upright(shown or coming)
                    yield self._pil.new("RGB", image.size) if shown is None and time > _LATE_START else image
                shown = coming
            self.duration += source.shown_for(shown)
            while (given + 0.5) / self._rate < self.duration or given == 0:
                given += 1
                yield source.upright(shown)


def thumbnail(path: files.PathLike, seconds: float, height: int = 180) -> bytes:
    """The frame on screen at `seconds`, as a JPEG."""
    with open_video(path) as source:
        shown = None
        for time, frame in source.frames(seconds):
            if time > seconds and shown is not None:
                break
            shown = frame
        full_width, full_height = source.shape(shown)
        image = source.upright(shown).resize((max(round(height * full_width / full_height), 1), height))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()


# A change is a square of this side whose mean colour moves by this many of 255 levels. Noise averages out in it.
_SIDE = 8
_LEVELS = 12


class Stillness:
    """Compares each frame with the last one that had changed, so a slow drift adds up."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None

    def is_broken_by(self, frame: UInt8[np.ndarray, "height width 3"]) -> bool:
        down = frame.shape[0] // _SIDE
        across = frame.shape[1] // _SIDE
        squares = frame[: down * _SIDE, : across * _SIDE].reshape(down, _SIDE, across, _SIDE, 3).mean(axis=(1, 3))
        if self._last is not None and np.abs(squares - self._last).max() < _LEVELS:
            return False
        self._last = squares
        return True
