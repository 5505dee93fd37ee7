"""Turns sentences into the padded word arrays that a model reads."""

import collections
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Integer

from caem_jax.batch import CHARACTERS_PER_WORD, Text
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.readers.tokens import tokenise

# A batch is padded to the first of these that holds its longest query. Each costs one compilation.
LENGTH_BUCKETS = (12, 18, 28, 48)

Tokeniser = Callable[[str], list[str]]
WordEncoder = Callable[[list[str]], Float[np.ndarray, "w e"]]


def length_buckets(longest: int) -> list[int]:
    return [*(size for size in LENGTH_BUCKETS if size < longest), longest]


def padded_length(lengths: Int[np.ndarray, "*n"], longest: int) -> Int[np.ndarray, "*n"]:
    """The bucket of each length, where the last bucket is `longest`."""
    buckets = np.array(length_buckets(longest))
    return buckets[np.searchsorted(buckets, lengths)]


class TextTable(NamedTuple):
    """What a model reads of each word, by its id. The arrays are NumPy's or JAX's."""

    vectors: Float[Any, "w e"]
    characters: Integer[Any, "w n"]

    def text(self, ids: Int[Any, "b l"], length: Int[Any, " b"], masked: Int[Any, "b k"]) -> Text:
        return Text(self.vectors[ids], length, self.characters[ids], masked)


class Tabled(NamedTuple):
    """Sentences as rows of a table, whose row 0 pads."""

    table: TextTable
    ids: Int[np.ndarray, " places"]  # of all sentences, end to end
    lengths: Int[np.ndarray, " b"]
    words: list[str]  # the classes of the masked-word loss


class Vocabulary(SentenceEncoder):
    """Word vectors by word, such as GloVe's. Others are zeros, unless there is an `encoder` to make them."""

    def __init__(
        self,
        words: Sequence[str],
        vectors: Float[np.ndarray, "w e"],
        encoder: WordEncoder | None = None,
        tokenise: Tokeniser = tokenise,
    ) -> None:
        self.words, self.vectors, self._encoder = list(words), vectors, encoder
        self.tokenise = tokenise
        self._known = dict(zip(words, vectors, strict=True))

    def unknown(self, words: Iterable[str]) -> list[str]:
        return [] if self._encoder else [word for word in dict.fromkeys(words) if word not in self._known]

    def lookup(self, words: Sequence[str]) -> Float[np.ndarray, "w e"]:
        if self._encoder and (new := [word for word in words if word not in self._known]):
            self._known |= zip(new, self._encoder(new), strict=True)
        zeros = np.zeros(self.vectors.shape[1], np.float32)
        return np.stack([self._known.get(word, zeros) for word in words])

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        """Each word's vector, and their mean."""
        own = Sentences(sentences, self, sys.maxsize)
        tokens, lengths = own.text(np.arange(len(sentences)), int(own.lengths.max()))[:2]
        mask = np.arange(tokens.shape[1]) < lengths[:, None]
        return EncodedSentences(tokens, mask, tokens.sum(axis=1) / np.maximum(lengths, 1)[:, None])

    def tabled(self, sentences: Iterable[str], max_words: int) -> Tabled:
        """Sentences share their words' rows, whose order is that of frequency."""
        tokenised = [self.tokenise(sentence)[:max_words] for sentence in sentences]
        counts = collections.Counter(word for words in tokenised for word in words)
        words = ["", *(word for word, _ in counts.most_common())]
        ids = {word: index for index, word in enumerate(words)}
        vectors = np.pad(self.lookup(words[1:]), ((1, 0), (0, 0)))
        spelt = np.array([word.encode(errors="replace") for word in words], f"S{CHARACTERS_PER_WORD}")
        return Tabled(
            TextTable(vectors, spelt.view(np.uint8).reshape(-1, CHARACTERS_PER_WORD)),
            np.array([ids[word] for sentence in tokenised for word in sentence], np.int32),
            np.array([len(sentence) for sentence in tokenised], np.int32),
            words,
        )


class Sentences:
    """Tokenised sentences, from which any batch is a few array lookups."""

    def __init__(self, sentences: Iterable[str], vocabulary: Vocabulary, max_words: int) -> None:
        self.table, self._ids, self.lengths, self.words = vocabulary.tabled(sentences, max_words)
        self._starts = np.cumsum(self.lengths) - self.lengths

    def word_ids(self, rows: Int[np.ndarray, " b"], size: int) -> Int[np.ndarray, "b l"]:
        place = np.arange(size)[None]
        ids = self._ids.take(self._starts[rows, None] + place, mode="clip")
        return np.where(place < self.lengths[rows, None], ids, 0)

    def text(self, rows: Int[np.ndarray, " b"], size: int) -> Text:
        return self.table.text(self.word_ids(rows, size), self.lengths[rows], np.full((len(rows), 1), -1, np.int32))
