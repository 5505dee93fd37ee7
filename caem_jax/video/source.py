"""A video file as a player sees it: its tracks, its clock, and the shape of its picture."""

import collections
import contextlib
import datetime
import errno
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, import_extra
from caem_jax.video import filters

logger = logging.getLogger(__name__)

FALLBACK_RATE = 25
# Where a format allows timestamps to start anew, a step further back or forward than these seconds is such a join.
_JOIN_BACK = 0.5
_JOIN_FORWARD = 10.0
# A camera that records on motion may rest for a night. A longer gap is a clock that was set, and not footage.
_LONGEST_GAP = 24 * 3600
# Decoding starts this many seconds early, since sound and reordered frames may be stored ahead of their time.
_LEAD = 2.0
# A picture that starts later or ends earlier than its file by more seconds than this is meant so. Less is a delay.
SLACK = 0.5


class BrokenVideo(CaemError):
    """This file cannot be read as a video. Others may be."""


class UnreadableFile(BrokenVideo):
    """The drive failed or refused, which says nothing about the video. Another try may work."""


@contextlib.contextmanager
def open_video(path: files.PathLike) -> Iterator["Source"]:
    """Opens a file for one pass. A failure to open it, here or in `Source.frames`, is a `BrokenVideo`."""
    av = import_extra("av", "video", "Reading video")
    place = files.absolute(path)
    if place.is_dir():
        raise BrokenVideo(f"{place} is a folder. Give one video file, or search the folder with `caem search`.")
    with contextlib.ExitStack() as stack:
        with decoding(place):
            # As a file object, so that a name is never taken for a URL or a pattern.
            file = stack.enter_context(place.open("rb"))
            # Before version 19, which needs Python 3.12, PyAV refuses a file whose tags are not UTF-8.
            lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
            container = stack.enter_context(av.open(file, options={"protocol_whitelist": "none"}, **lenient))
            source = Source(place, container)
        yield source


@contextlib.contextmanager
def decoding(path: files.Path) -> Iterator[None]:
    av = import_extra("av", "video", "Reading video")
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        # FFmpeg's errors are about the content, and so is a seek to a place that no file has.
        if not isinstance(error, av.FFmpegError | ValueError) and error.errno != errno.EINVAL:
            raise UnreadableFile(f"{path} cannot be read ({reason}). Check the drive, and try again.") from error
        raise BrokenVideo(f"{path} cannot be decoded ({reason}). Check that it plays, or get it again.") from error


def stated_duration(path: files.PathLike) -> float:
    """The seconds that a file's header promises, or 0. Only decoding tells the truth."""
    try:
        with open_video(path) as source:
            return max((source.container.duration or 0) / 1e6, 0)
    except BrokenVideo:
        return 0.0


def sound_only_duration(path: files.PathLike) -> float | None:
    """The seconds of a file without a picture, read through since its header may only guess, or else None."""
    with open_video(path) as source, decoding(source.path):
        if source.picture is not None:
            return None
        collections.deque(source.packets(), maxlen=0)
        if not source.end(0):
            raise ValueError("it has no picture, and next to no sound")
        return source.end(0)


def recorded_at(path: files.PathLike) -> datetime.datetime:
    """When the video was recorded, or else when its file was last changed, as a clock on the wall showed it."""
    tags = {}
    with contextlib.suppress(BrokenVideo), open_video(path) as source:
        tags = {name.lower(): value for name, value in source.container.metadata.items()}
    for name in ("com.apple.quicktime.creationdate", "creation_time", "date"):
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(tags.get(name, ""))
            if moment.year > 1970:  # A camera whose clock was never set gives the start of its calendar.
                is_universal = moment.tzinfo == datetime.UTC  # Any other offset is that of the camera's place.
                return (moment.astimezone() if is_universal else moment).replace(tzinfo=None)
    return datetime.datetime.fromtimestamp(os.path.getmtime(path))


def has_moving_picture(path: files.PathLike) -> bool:
    """Whether FFmpeg takes the file for more than a still picture. One that it cannot open is a `BrokenVideo`."""
    with open_video(path) as source:
        name = source.container.format.name
        is_still = name.endswith("_pipe") or name in ("image2", "tty", "bin") or not source.picture
        return not is_still and source.picture.frames != 1 and (source.container.duration or math.inf) > SLACK * 1e6


def was_misread(path: files.PathLike, duration: float, crops: bool) -> bool:
    """Whether an index of format 1, which found this `duration`, holds wrong rows for the file."""
    with open_video(path) as source:
        cover = source.picture.disposition.attached_pic
        first = next(stream for stream in source.container.streams.video if not stream.disposition & cover)
        stated = (source.container.duration or 0) / 1e6
        return (
            source.picture is not first
            or source.picture.codec_context.color_trc in filters.HDR_TRANSFERS
            or (crops and float(source.picture.sample_aspect_ratio or 1) != 1)
            or stated > duration + SLACK
        )


def _tracks(container: Any, kind: str) -> list[Any]:
    """Those that can be decoded and are no cover. The one that FFmpeg picks is first."""
    streams = dict.fromkeys([container.streams.best(kind), *getattr(container.streams, kind)])
    usable = (stream for stream in streams if stream is not None and stream.codec_context)
    return [stream for stream in usable if not stream.disposition & stream.disposition.attached_pic]


class Source:
    """The picture that a player shows of a file, and the sound that it plays. One of the two may be None."""

    def __init__(self, path: files.Path, container: Any) -> None:
        self._av = import_extra("av", "video", "Reading video")
        self.path = path
        self.container = container
        self.picture: Any = next(iter(_tracks(container, "video")), None)
        self.sounds = _tracks(container, "audio")
        self.sound: Any = next(iter(self.sounds), None)
        if self.picture is not None:
            self.picture.codec_context.thread_type = "AUTO"
        elif self.sound is None or not all(stream.codec_context for stream in container.streams.video):
            raise ValueError("it has no video stream in a known format")
        self._may_restart = bool(container.format.flags & self._av.format.Flags.ts_discont.value)
        # A player's clock starts with the first stream to start, which may be the sound.
        self._origin = None if container.start_time is None else container.start_time / 1e6
        self._reached = 0.0  # by any track, on the file's own clock
        self._played = -math.inf  # by the picture or the sound, with joined parts moved
        self._last_picture = (-math.inf, 0.0)  # when the latest so far is shown, and for how long
        self._mirrored: bool | None = None

    def frames(self, start: float = 0.0, with_sound: bool = False) -> Iterator[tuple[float, Any]]:
        """Decoded frames with their times in seconds, from a key frame at or before `start`.

        A packet that cannot be decoded is skipped with a note, as a player skips it.
        """
        self._require_picture()
        wanted = {self.picture, self.sound} if with_sound else {self.picture}
        ends = dict.fromkeys(wanted, 0.0)
        pictures = skipped = 0
        with decoding(self.path):
            for packet in self._from_key_frame(start):
                if packet.stream not in wanted or _is_repeat(packet):
                    continue
                try:
                    decoded = packet.decode()
                except self._av.FFmpegError:
                    skipped += packet.stream is self.picture
                    continue
                for frame in decoded:
                    time = self.time_of(frame, packet.stream, ends[packet.stream])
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

    def deinterlaced_frames(self, start: float) -> Iterator[tuple[float, Any]]:
        """With those of the sound."""
        return filters.deinterlaced(self.frames(start, with_sound=True))

    def key_frames(self, spacing: float) -> Iterator[tuple[float, Any]]:
        """The first key frame in every `spacing` seconds, with its time. No other frame is decoded."""
        self._require_picture()
        due = -math.inf
        decoder = self.picture.codec_context
        decoder.thread_type = "SLICE"
        with decoding(self.path):
            for packet in self.packets():
                is_key = packet.stream is self.picture and packet.is_keyframe and packet.size
                time = self.time_of(packet, self.picture, math.nan) if is_key else math.nan
                if not time >= due:
                    continue
                try:
                    decoded = [*decoder.decode(packet), *decoder.decode(None)]
                except self._av.FFmpegError:
                    decoded = []
                decoder.flush_buffers()
                if decoded:
                    due = (max(time, 0) // spacing + 1) * spacing
                    yield max(time, 0), decoded[0]
            self._refuse_if_cut_short(self.end(0) or math.inf)

    def _require_picture(self) -> None:
        if self.picture is None:
            raise BrokenVideo(f"{self.path} has sound and no picture. Search what is said in it, or give a video.")

    def end(self, last_frame_end: float) -> float:
        """When the video ends, once it has been read through. Its last frame is held while the sound goes on."""
        played = max(self._played, sum(self._last_picture)) - (self._origin or 0)
        return played if played > last_frame_end + SLACK else last_frame_end

    def shown_for(self, frame: Any) -> float:
        if frame.duration:
            return float(frame.duration * self.picture.time_base)
        return 1 / float(self.picture.average_rate or FALLBACK_RATE)

    def is_plain(self, frame: Any) -> bool:
        """Whether scaling alone makes the frame look as it should."""
        return not frame.rotation and not self._is_mirrored(frame) and not self.converts_colours(frame)

    def converts_colours(self, frame: Any) -> bool:
        return bool(filters.colour_filter(frame))

    def upright(self, frame: Any, most_height: float = math.inf) -> Any:
        """The frame as a `PIL.Image` in ordinary colours, turned, mirrored and stretched as the file asks."""
        scale = min(most_height / self.shape(frame)[1], 1)
        stored = (frame.width * float(self.picture.sample_aspect_ratio or 1), frame.height)
        width, height = (max(round(side * scale), 1) for side in stored)
        with decoding(self.path):
            image = filters.as_image(frame, width, height)
        if self._is_mirrored(frame):
            image = image.transpose(import_extra("PIL.Image", "video", "Reading video").Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image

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

    def time_of(self, frame: Any, stream: Any, expected: float) -> float:
        # AVI stores no presentation times, and FFmpeg's guesses at them are out of order where there are B-frames.
        stamp = frame.dts if self.container.format.name == "avi" and stream is self.picture else frame.pts
        if stamp is None:
            return expected
        if self._origin is None:
            self._origin = float(stamp * stream.time_base)
        return float(stamp * stream.time_base) - self._origin

    def _from_key_frame(self, start: float) -> Iterator[Any]:
        if start <= _LEAD or self._origin is None:
            yield from self.packets()
            return
        goal = self._origin + start - _LEAD
        if not self._may_restart:  # Such a file can only be read through, but that is quick without decoding.
            self.container.seek(int(goal / self.picture.time_base), stream=self.picture)
        held: list[Any] = []
        packets = self.packets()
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

    def packets(self) -> Iterator[Any]:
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
                    time += offsets[part]
                if stream in (self.picture, self.sound):
                    self._note_played(packet, time, length)
            yield packet

    def _note_played(self, packet: Any, time: float, length: float) -> None:
        before = time if self._played == -math.inf else self._played
        if time + length - before > _LONGEST_GAP:
            raise BrokenVideo(
                f"{self.path} has a clock that jumps by {(time + length - before) / 3600:,.0f} hours after "
                f"{before - (self._origin or 0):.1f} s. Cut it in two there, or encode it again with new timestamps."
            )
        self._played = max(self._played, time + length)
        # Reordered frames are shown a few frames after they are decoded, which in a slideshow is many seconds.
        if packet.stream is self.picture and packet.pts is not None:
            self._last_picture = max(self._last_picture, (float(packet.pts * packet.time_base), length))

    def _refuse_if_cut_short(self, picture_end: float) -> None:
        if self._may_restart:
            return  # These formats state no length.
        # FFmpeg shortens an AVI file's duration to fit its size, but leaves its count of frames.
        ticks = self.picture.frames if self.container.format.name == "avi" else self.picture.duration
        if self.container.format.name == "asf":
            ticks = 0  # Every track of a WMV file states the length of the longest.
        promises = [
            # The length of a fragmented MP4 file counts from 0, wherever it starts.
            (picture_end + max(self._origin or 0, 0), float((ticks or 0) * self.picture.time_base)),
            (max(self._reached, picture_end), (self.container.duration or 0) / 1e6),
        ]
        for found, stated in promises:
            if found < 0.9 * stated - 1:
                raise ValueError(f"it is cut short: it ends after {found:.1f} of {stated:.1f} s")


def _is_repeat(packet: Any) -> bool:
    """Theora repeats a frame by an empty packet, which a decoder would take for the end."""
    return not packet.size and packet.pts is not None
