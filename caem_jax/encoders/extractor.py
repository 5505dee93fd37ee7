"""From a video file to feature rows, a few frames at a time."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders import DEFAULT_MODEL
from caem_jax.encoders.loading import vision_tower
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.errors import import_extra
from caem_jax.video.decode import FrameReader, Stillness


class Extractor:
    """Encodes the frame on screen at (k + 0.5) / `rate` seconds as row k.

    Args:
        model: A CLIP, SigLIP or SigLIP 2 model: its name on the Hugging Face hub, or a folder.
        rate: Rows a second.
        revision: The hub commit or the folder's checksum that the model must have.
        batch_size: Frames encoded at once.
        dtype: The type of the matrix products. The default is float32 on a CPU, and bfloat16 on an accelerator.
        skip_still: Whether a frame that looks like the last encoded one takes that one's row.

    Attributes:
        description: What made the rows. Feature files, models and indexes record it.
        pretrained: The checkpoint, which also holds the text tower of the same space.
        width: The width of a row.

    Example:
        rows, duration = caem_jax.Extractor("google/siglip2-base-patch16-224").features("clip.mp4")
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        rate: float = 1.0,
        *,
        revision: str | None = None,
        batch_size: int = 8,
        dtype: str | None = None,
        skip_still: bool = False,
    ) -> None:
        import_extra("av", "video", "Reading video")  # before a long download
        self.pretrained = Pretrained(model, revision)
        self._rate = rate
        self._batch_size = batch_size
        self._tower = vision_tower(self.pretrained, dtype)
        self.width = self._tower.width
        self.description: dict[str, Any] = {
            "kind": self.pretrained.family,
            **self.pretrained.description,
            "rows_per_second": rate,
        }
        if skip_still:
            self.description["skip_still"] = True

    @classmethod
    def from_description(cls, description: dict[str, Any], model: str | None = None) -> "Extractor":
        """The extractor that `description` records. `model` is its folder's new place, if that has moved."""
        return cls(
            model or description["model"],
            description["rows_per_second"],
            revision=description["revision"],
            skip_still=description.get("skip_still", False),
        )

    def features(
        self, video: files.PathLike, on_rows: Callable[[int], object] = lambda _: None
    ) -> tuple[Float[np.ndarray, "rows width"], float]:
        """The rows, and the duration in seconds."""
        batches = []

        def keep(rows: np.ndarray) -> None:
            batches.append(rows)
            on_rows(len(rows))

        duration = self.stream(video, keep)
        return np.concatenate(batches), duration

    def stream(self, video: files.PathLike, on_batch: Callable[[np.ndarray], object]) -> float:
        """Hands the rows to `on_batch` as they come, and returns the duration. A thread decodes one batch ahead."""
        reader = FrameReader(video, self._rate)
        stillness = Stillness() if self.description.get("skip_still") else None
        with contextlib.closing(reader.pictures()) as pictures, concurrent.futures.ThreadPoolExecutor(1) as thread:

            def decode() -> list[np.ndarray]:
                return [self._tower.prepare(picture) for picture in itertools.islice(pictures, self._batch_size)]

            coming = thread.submit(decode)
            rows = np.zeros((1, self.width), np.float32)
            while batch := coming.result():
                coming = thread.submit(decode)
                is_new = [stillness is None or stillness.is_broken_by(frame) for frame in batch]
                new_rows = self._encode(list(itertools.compress(batch, is_new)))
                rows = np.concatenate([rows[-1:], *new_rows])[np.cumsum(is_new)]
                on_batch(rows)
        return reader.duration

    def _encode(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        """A short batch goes frame by frame: nothing is spent on padding, and only two shapes are compiled."""
        parts = [np.stack(frames)] if len(frames) == self._batch_size else [frame[None] for frame in frames]
        return [self._tower.encode(part) for part in parts]


def same_rows(a: dict[str, Any] | None, b: dict[str, Any] | None) -> bool:
    """Whether two extractors' descriptions promise the same rows. The encoder's folder may have moved."""
    return isinstance(a, dict) and isinstance(b, dict) and a | {"model": ""} == b | {"model": ""}
