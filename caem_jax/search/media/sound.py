"""A video's sound as samples at one rate, each in its place on a player's clock."""

import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import import_extra
from caem_jax.video.source import Source, decoding, open_video

logger = logging.getLogger(__name__)

_JITTER = 0.02  # Sound that is within these seconds of its place is joined as it comes.
_SILENCE = 1e-3  # 60 dB below full scale
_ALIKE = 0.99  # the correlation of two signals

Channels = Float[np.ndarray, "channels samples"]


class Mixer:
    """Mixes and resamples decoded frames from `start` seconds on, with silence in the gaps between them."""

    def __init__(self, layout: Any, rate: int, start: float = 0.0) -> None:
        self._av = import_extra("av", "video", "Reading sound")
        self._layout = self._av.AudioLayout(layout)
        self._rate = rate
        self._start = start
        self._resampler: Any = None
        self._kind: tuple[Any, ...] = ()
        self._placed = 0

    def place(self, time: float, frame: Any) -> Iterator[Channels]:
        """The samples that follow those given so far, up to the end of this frame."""
        if "ambisonic" in frame.layout.name:
            frame = self._first_channel(frame)
        kind = (frame.format.name, frame.layout.name, frame.sample_rate)
        if kind != self._kind:
            self._kind = kind
            within_full_scale = {"rematrix_maxval": "1"}
            self._resampler = self._av.AudioResampler("flt", self._layout, self._rate, options=within_full_scale)
        frame.pts = None
        gap = round((time - self._start) * self._rate) - self._placed
        if self._placed and abs(gap) <= _JITTER * self._rate:
            gap = 0
        while gap > 0:
            silent = min(gap, self._rate)
            gap -= silent
            self._placed += silent
            yield np.zeros((self._layout.nb_channels, silent), np.float32)
        if parts := [part.to_ndarray().reshape(part.samples, -1) for part in self._resampler.resample(frame)]:
            samples = np.concatenate(parts).T[:, -gap:]
            self._placed += samples.shape[1]
            yield samples

    def _first_channel(self, frame: Any) -> Any:
        """FFmpeg cannot mix ambisonic sound down, but its first channel hears every direction."""
        samples = frame.to_ndarray()
        first = samples[:1] if frame.format.is_planar else samples[:, :: frame.layout.nb_channels]
        mono = self._av.AudioFrame.from_ndarray(np.ascontiguousarray(first), frame.format.name, "mono")
        mono.sample_rate = frame.sample_rate
        return mono


def samples_by_track(video: files.PathLike, rate: int) -> list[Generator[Channels, None, None]]:
    """The sound of each track in short pieces, from the player's second 0. The track that a player plays is first."""
    with open_video(video) as source:
        return [_samples(video, number, rate) for number in range(len(source.sounds))]


def _samples(video: files.PathLike, track: int, rate: int) -> Generator[Channels, None, None]:
    mixer = None
    with open_video(video) as source, decoding(source.path):
        source.sound = source.sounds[track]
        for time, frame in sound_frames(source):
            mixer = mixer or Mixer("mono" if "ambisonic" in frame.layout.name else frame.layout, rate)
            yield from mixer.place(time, frame)


def sound_frames(source: Source) -> Iterator[tuple[float, Any]]:
    """Decoded frames with their times in seconds. A damaged packet is skipped, with a note.

    It never seeks: decoders and the resampler carry state, so only this gives the same samples every time.
    """
    av = import_extra("av", "video", "Reading sound")
    expected = 0.0
    damaged = 0
    with decoding(source.path):
        for packet in source.packets():
            try:
                frames = packet.decode() if packet.stream is source.sound else []
            except av.FFmpegError:
                damaged += 1
                continue
            for frame in frames:
                time = source.time_of(frame, source.sound, expected)
                expected = time + frame.samples / frame.sample_rate
                yield time, frame
    if damaged:
        logger.warning("%s: skipped %d damaged packets of sound.", source.path, damaged)


def signals(channels: Channels) -> list[Float[np.ndarray, " samples"]]:
    """Where a track may hold speech, each at full scale: its mix, and then every channel that is unlike the mix."""
    audible = channels[np.abs(channels).max(axis=1, initial=0) > _SILENCE]
    if not len(audible):
        return []
    products = audible @ audible.T
    # A channel that is wired the wrong way round would cancel the others.
    mix = np.copysign(1, products[products.diagonal().argmax()]) @ audible
    likeness = np.abs(audible @ mix) / np.sqrt(products.diagonal() * (mix @ mix))
    return [signal / np.abs(signal).max() for signal in (mix, *audible[likeness < _ALIKE])]


class SoundBuffer:
    """Stretches of a sound that comes in pieces. It only winds forward, and holds no more than one stretch."""

    def __init__(self, pieces: Iterator[Channels]) -> None:
        self._pieces = pieces
        self._held = [np.zeros((1, 0), np.float32)]
        self._read = 0

    def stretch(self, first: int, count: int) -> Channels:
        """That many samples from number `first` on, or fewer where the sound ends."""
        while self._read < first + count and (piece := next(self._pieces, None)) is not None:
            if self._read <= first:
                self._held.clear()
            self._held.append(piece)
            self._read += piece.shape[1]
        joined = np.concatenate(self._held, axis=1)
        self._held = [joined[:, joined.shape[1] - (self._read - first) :]]
        return np.nan_to_num(self._held[0][:, :count], posinf=0, neginf=0)
