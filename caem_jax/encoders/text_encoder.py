"""Word vectors from a pretrained text tower. Each word is encoded alone, so any word has a vector."""

import numpy as np
from jaxtyping import Float

from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.text_tower import BATCH

__all__ = ["BATCH", "TextEncoder"]


class TextEncoder:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self._tower = load_text_encoder(model, revision)
        self.description = self._tower.description

    def encode(self, words: list[str]) -> Float[np.ndarray, "w e"]:
        return self._tower.sentence_vectors(words)
