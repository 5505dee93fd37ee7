"""What the pretrained text towers share: tokenising, batching and reading weights late."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from tqdm import tqdm

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.encoders.transformer import Weights
from caem_jax.errors import CaemError, import_extra

BATCH = 8
_SHORTEST_PADDING = 16


class TextTower(SentenceEncoder):
    """A pretrained text encoder. Its weights are read when it first encodes.

    Attributes:
        description: The checkpoint's "model" and "revision".
        width: The width of a sentence's vector.
        token_width: The width of a token's vector.
        length: The most tokens that it reads of a sentence, with those that mark its start and end.
    """

    width: int
    token_width: int
    length: int
    _table = "text_model.embeddings.token_embedding.weight"

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained, self.description = pretrained, pretrained.description

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        """Token vectors are padded with zeros to the longest sentence. A sentence past `length` is cut."""
        return self._encode(sentences, keep_tokens=True)

    def sentence_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "b s"]:
        """As `encode(sentences).sentence`, without the memory that token vectors take."""
        return self._encode(sentences, keep_tokens=False).sentence

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        """The sentences that `encode` cuts."""
        return [sentence for sentence in sentences if len(self._token_ids(sentence)) > self.length]

    def _encode(self, sentences: Sequence[str], keep_tokens: bool) -> EncodedSentences:
        # A sentence that is cut keeps the token that ends it.
        ids = [[*row[:-1][: self.length - 1], row[-1]] for row in map(self._token_ids, sentences)]
        lengths = np.array([len(row) for row in ids], int)
        longest = int(lengths.max(initial=0)) if keep_tokens else 0
        tokens = np.zeros((len(ids), longest, self.token_width), np.float32)
        vectors = np.zeros((len(ids), self.width), np.float32)
        order, size = np.argsort(lengths, kind="stable"), 1 if len(ids) == 1 else BATCH
        for first in tqdm(range(0, len(ids), size), "Encoding text", delay=2, disable=None, leave=False):
            rows = np.resize(order[first : first + size], size)
            mask = np.arange(self._padded_length(int(lengths[rows].max())))[None] < lengths[rows, None]
            padded = np.full(mask.shape, self._padding_id())
            padded[mask] = np.concatenate([ids[row] for row in rows])
            embedded = self._pretrained.look_up(self._table, padded)
            with jax.default_matmul_precision("highest"):
                in_context, vectors[rows] = jax.device_get(self._apply(*jax.device_put((embedded, mask))))
            tokens[rows, : mask.shape[1]] = (in_context * mask[..., None])[:, :longest]
        return EncodedSentences(tokens, np.arange(longest)[None] < lengths[:, None], vectors)

    @abc.abstractmethod
    def _apply(
        self, embedded: Float[Array, "b n h"], mask: Bool[Array, "b n"]
    ) -> tuple[Float[Array, "b n h"], Float[Array, "b s"]]:
        """Token vectors and sentence vectors, from the rows of the embedding table."""

    def _read_weights(self) -> Weights:
        return self._pretrained.weights("text", without=self._table)

    @functools.cached_property
    def _weights(self) -> Weights:
        return jax.device_put(self._read_weights())

    def _padded_length(self, longest: int) -> int:
        """Powers of two, so that few shapes are compiled."""
        return min(max(_SHORTEST_PADDING, 1 << (longest - 1).bit_length()), self.length)

    def _padding_id(self) -> int:
        return 0

    def _token_ids(self, sentence: str) -> list[int]:
        return self._tokenizer.encode(as_utf8(sentence)).ids

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """It neither pads nor cuts. transformers holds the library below version 1, so both of its APIs serve."""
        tokenizers = import_extra("tokenizers", "video", "Encoding text")
        path = self._pretrained.file("tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # Before version 1, it raises nothing more specific.
            raise CaemError(f"{path} is no tokenizer ({error}). Download it again.") from error
        if tokenizers.__version__.startswith("0."):
            tokenizer.no_padding()
            tokenizer.no_truncation()
            return tokenizer
        tokenizer.padding = None
        tokenizer.truncation = None
        return tokenizer.compile()


def as_utf8(text: str) -> str:
    """Tokenizers refuse the lone surrogates that stand for a command line's undecodable bytes."""
    return text.encode(errors="replace").decode()
