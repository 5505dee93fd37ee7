"""From a video file to feature rows, a few frames at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders import siglip
from caem_jax.encoders.pretrained import DEFAULT_MODEL, Pretrained
from caem_jax.errors import import_extra
from caem_jax.video.decode import FrameReader


class Extractor:
    def __init__(
        self, model: str = DEFAULT_MODEL, rate: float = 1.0, *, revision: str | None = None, batch_size: int = 8
    ) -> None:
        import_extra("av", "video", "Reading video")  # before a long download
        self._pretrained, self._rate, self._batch_size = Pretrained(model, revision), rate, batch_size
        self.description = {"kind": "siglip", **self._pretrained.description, "rows_per_second": rate}

    @classmethod
    def from_description(cls, description: dict[str, Any], model: str | None = None) -> "Extractor":
        """The extractor that `description` records. `model` is its folder's new place, if that has moved."""
        return cls(model or description["model"], description["rows_per_second"], revision=description["revision"])

    @functools.cached_property
    def _weights(self) -> Any:
        return jax.device_put(self._pretrained.weights("vision"))

    def features(
        self, video: files.PathLike, on_rows: Callable[[int], object] = lambda _: None
    ) -> tuple[Float[np.ndarray, "n d"], float]:
        """The rows, and the duration in seconds."""
        side, heads = siglip.image_side(self._weights), self._pretrained.heads("vision")
        reader = FrameReader(video, self._rate, (side, side))
        frames, rows = iter(reader), []
        while batch := list(itertools.islice(frames, self._batch_size)):
            padded = np.stack(batch + batch[-1:] * (self._batch_size - len(batch)))
            rows.append(np.array(siglip.encode_images(self._weights, padded, heads))[: len(batch)])
            on_rows(len(batch))
        return np.concatenate(rows), reader.duration
