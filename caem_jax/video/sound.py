"""A video's sound as samples at one rate, each in its place on a player's clock."""

import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import import_extra
from caem_jax.video.source import decoding, open_video

logger = logging.getLogger(__name__)

_JITTER = 0.02  # Sound that is within these seconds of its place is joined as it comes.


class Mixer:
    """Mixes and resamples decoded frames from `start` seconds on, with silence in the gaps between them."""

    def __init__(self, layout: str, rate: int, start: float = 0.0) -> None:
        self._av = import_extra("av", "video", "Reading sound")
        self._layout = self._av.AudioLayout(layout)
        self._rate = rate
        self._start = start
        self._resampler: Any = None
        self._kind: tuple[Any, ...] = ()
        self._placed = 0

    def place(self, time: float, frame: Any) -> Iterator[Float[np.ndarray, "channels samples"]]:
        """The samples that follow those given so far, up to the end of this frame."""
        if "ambisonic" in frame.layout.name:
            frame = self._first_channel(frame)
        kind = (frame.format.name, frame.layout.name, frame.sample_rate)
        if kind != self._kind:
            self._kind = kind
            within_full_scale = {"rematrix_maxval": "1"}
            self._resampler = self._av.AudioResampler("fltp", self._layout, self._rate, options=within_full_scale)
        frame.pts = None
        gap = round((time - self._start) * self._rate) - self._placed
        if self._placed and abs(gap) <= _JITTER * self._rate:
            gap = 0
        while gap > 0:
            silent = min(gap, self._rate)
            gap -= silent
            self._placed += silent
            yield np.zeros((self._layout.nb_channels, silent), np.float32)
        if parts := [part.to_ndarray() for part in self._resampler.resample(frame)]:
            samples = np.concatenate(parts, axis=1)[:, -gap:]
            self._placed += samples.shape[1]
            yield samples

    def _first_channel(self, frame: Any) -> Any:
        """FFmpeg cannot mix ambisonic sound down, but its first channel hears every direction."""
        samples = frame.to_ndarray()
        first = samples[:1] if frame.format.is_planar else samples[:, :: frame.layout.nb_channels]
        mono = self._av.AudioFrame.from_ndarray(np.ascontiguousarray(first), frame.format.name, "mono")
        mono.sample_rate = frame.sample_rate
        return mono


def mono_samples(video: files.PathLike, rate: int) -> Generator[Float[np.ndarray, " samples"], None, None]:
    """All of the sound in short pieces, from the player's second 0. A damaged packet is silence, with a note.

    It never seeks: decoders and the resampler carry state, so only this gives the same samples every time.
    """
    av = import_extra("av", "video", "Reading sound")
    mixer = Mixer("mono", rate)
    expected = 0.0
    damaged = 0
    with open_video(video) as source, decoding(source.path):
        if source.sound is None:
            return
        for packet in source.packets():
            try:
                frames = packet.decode() if packet.stream is source.sound else []
            except av.FFmpegError:
                damaged += 1
                continue
            for frame in frames:
                time = source.time_of(frame, source.sound, expected)
                expected = time + frame.samples / frame.sample_rate
                yield from (samples[0] for samples in mixer.place(time, frame))
    if damaged:
        logger.warning("%s: skipped %d damaged packets of sound.", source.path, damaged)


class Tape:
    """Stretches of a sound that comes in pieces. It only winds forward, and holds no more than one stretch."""

    def __init__(self, pieces: Iterator[Float[np.ndarray, " _"]]) -> None:
        self._pieces = pieces
        self._held = np.zeros(0, np.float32)
        self._read = 0

    def stretch(self, first: int, count: int) -> Float[np.ndarray, " samples"]:
        """That many samples from number `first` on, or fewer where the sound ends."""
        held = [self._held]
        while self._read < first + count and (piece := next(self._pieces, None)) is not None:
            if self._read <= first:
                held.clear()
            held.append(piece)
            self._read += len(piece)
        joined = np.concatenate(held)
        self._held = joined[len(joined) - (self._read - first) :]
        return np.nan_to_num(self._held[:count], posinf=0, neginf=0)
