"""Word vectors from SigLIP's text tower. Each word is encoded alone, so any word has a vector."""

import functools
import string
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from caem_jax.encoders import siglip
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.errors import import_extra

BATCH = 8
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextEncoder:
    def __init__(self, model: str, revision: str | None = None) -> None:
        sentencepiece = import_extra("sentencepiece", "video", "data.text_encoder")
        self._pretrained = Pretrained(model, revision)
        self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(self._pretrained.file("spiece.model")))
        self.description = self._pretrained.description

    @functools.cached_property
    def _weights(self) -> Any:
        return jax.device_put(self._pretrained.weights("text"))

    def encode(self, words: list[str]) -> Float[np.ndarray, "w e"]:
        length = len(self._weights["embeddings.position_embedding.weight"])
        tokens = np.full((-(-len(words) // BATCH) * BATCH, length), self._pieces.eos_id(), np.int32)
        for row, word in enumerate(words):
            pieces = self._pieces.encode(word.lower().translate(_NO_PUNCTUATION))[: length - 1]
            tokens[row, : len(pieces)] = pieces
        batches = tqdm(tokens.reshape(-1, BATCH, length), "Encoding words", delay=2, disable=None, leave=False)
        heads = self._pretrained.heads("text")
        return np.concatenate([np.asarray(siglip.encode_tokens(self._weights, batch, heads)) for batch in batches])[
            : len(words)
        ]
