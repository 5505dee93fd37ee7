"""Turns sentences into the padded arrays that a model reads: word by word, or as whole sentences."""

import abc
import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Integer
from tqdm import tqdm

from caem_jax import files, tensors
from caem_jax.batch import CHARACTERS_PER_WORD, Text
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError
from caem_jax.readers.features import unit_rows
from caem_jax.readers.word_vectors import tokenise

# A batch is padded to the first of these that holds its longest query. Each costs one compilation.
LENGTH_BUCKETS = (12, 18, 28, 48)

CACHE_VERSION = 1
SENTENCES_AT_ONCE = 256

TokenVectors = Float[np.ndarray, "places embedding"]
Tokeniser = Callable[[str], list[str]]
WordEncoder = Callable[[list[str]], Float[np.ndarray, "vocabulary embedding"]]


def length_buckets(longest: int) -> list[int]:
    return [*(size for size in LENGTH_BUCKETS if size < longest), longest]


def padded_length(lengths: Int[np.ndarray, "*shape"], longest: int) -> Int[np.ndarray, "*shape"]:
    """The bucket of each length, where the last bucket is `longest`."""
    buckets = np.array(length_buckets(longest))
    return buckets[np.searchsorted(buckets, lengths)]


class TextTable(NamedTuple):
    """What a model reads of each word, by its id. The arrays are NumPy's or JAX's."""

    vectors: Float[Any, "vocabulary embedding"]
    characters: Integer[Any, "vocabulary characters"]

    def text(self, ids: Int[Any, "batch words"], length: Int[Any, " batch"], masked: Int[Any, "batch masked"]) -> Text:
        return Text(self.vectors[ids], length, self.characters[ids], masked)


class Sentences:
    """Sentences as rows of a table, whose row 0 pads. Any batch of them is a few array lookups."""

    def __init__(
        self, table: TextTable, ids: Int[np.ndarray, " places"], lengths: Int[np.ndarray, " batch"], words: list[str]
    ) -> None:
        """`ids` are those of all sentences, end to end, and `words` the classes of the masked-word loss."""
        self.table = table
        self.lengths = lengths
        self.words = words
        self._ids = ids
        self._starts = np.cumsum(lengths) - lengths

    def word_ids(self, rows: Int[np.ndarray, " batch"], size: int) -> Int[np.ndarray, "batch words"]:
        place = np.arange(size)[None]
        ids = self._ids.take(self._starts[rows, None] + place, mode="clip")
        return np.where(place < self.lengths[rows, None], ids, 0)

    def text(self, rows: Int[np.ndarray, " batch"], size: int) -> Text:
        return self.table.text(self.word_ids(rows, size), self.lengths[rows], np.full((len(rows), 1), -1, np.int32))


class QueryVectors(abc.ABC):
    """Gives a model the vectors of its queries. A model folder keeps `words` and their `vectors`."""

    words: list[str]
    vectors: Float[np.ndarray, "vocabulary embedding"]
    max_words: int
    tokenise: Tokeniser = staticmethod(tokenise)
    is_scaled = False  # whether every vector is given at unit length

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    @abc.abstractmethod
    def sentences(self, sentences: Iterable[str]) -> Sentences:
        """Each is cut to `max_words`."""

    def unknown(self, words: Iterable[str]) -> list[str]:
        """Those that have no vector."""
        return []

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        """Those that an encoder cuts."""
        return []


class Vocabulary(QueryVectors):
    """Word vectors by word, such as GloVe's. Others are zeros, unless there is an `encoder` to make them."""

    def __init__(
        self,
        words: Sequence[str],
        vectors: Float[np.ndarray, "vocabulary embedding"],
        max_words: int,
        tokenise: Tokeniser = tokenise,
        encoder: WordEncoder | None = None,
    ) -> None:
        self.words = list(words)
        self.vectors = vectors
        self.max_words = max_words
        self.tokenise = tokenise
        self._encoder = encoder
        self._known = dict(zip(words, vectors, strict=True))

    def unknown(self, words: Iterable[str]) -> list[str]:
        return [] if self._encoder else [word for word in dict.fromkeys(words) if word not in self._known]

    def lookup(self, words: Sequence[str]) -> Float[np.ndarray, "vocabulary embedding"]:
        if self._encoder and (new := [word for word in words if word not in self._known]):
            self._known |= zip(new, self._encoder(new), strict=True)
        zeros = np.zeros(self.width, np.float32)
        return np.stack([self._known.get(word, zeros) for word in words])

    def sentences(self, sentences: Iterable[str]) -> Sentences:
        """Sentences share their words' rows, whose order is that of frequency."""
        tokenised = [self.tokenise(sentence)[: self.max_words] for sentence in sentences]
        counts = collections.Counter(word for words in tokenised for word in words)
        words = ["", *(word for word, _ in counts.most_common())]
        ids = {word: index for index, word in enumerate(words)}
        vectors = np.pad(self.lookup(words[1:]), ((1, 0), (0, 0)))
        spelt = np.array([word.encode(errors="replace") for word in words], f"S{CHARACTERS_PER_WORD}")
        return Sentences(
            TextTable(vectors, spelt.view(np.uint8).reshape(-1, CHARACTERS_PER_WORD)),
            np.array([ids[word] for sentence in tokenised for word in sentence], np.int32),
            np.array([len(sentence) for sentence in tokenised], np.int32),
            words,
        )


def encoded_rows(encoder: SentenceEncoder, sentences: Sequence[str]) -> list[TokenVectors]:
    """Where the sentence's vector and the tokens' differ in width, zeros fill up the narrower."""
    encoded = encoder.encode(sentences)
    name = type(encoder).__name__
    count = len(sentences)
    if not isinstance(encoded, EncodedSentences):
        raise CaemError(f"{name}.encode must return caem_jax.EncodedSentences, not {type(encoded).__name__}.")
    tokens, mask, whole = (np.asarray(part) for part in encoded)
    if tokens.ndim != 3 or whole.ndim != 2 or mask.shape != tokens.shape[:2] or {len(mask), len(whole)} != {count}:
        raise CaemError(
            f"For {count} sentences, {name}.encode must give tokens [{count}, l, e], a mask [{count}, l] and sentence "
            f"vectors [{count}, s]. It gave {tokens.shape}, {mask.shape} and {whole.shape}."
        )
    width = max(tokens.shape[2], whole.shape[1])
    rows = []
    for sentence, vector, own, is_token in zip(sentences, whole, tokens, mask.astype(bool), strict=True):
        rows.append(np.zeros((1 + is_token.sum(), width), np.float32))
        rows[-1][0, : len(vector)] = vector
        rows[-1][1:, : own.shape[1]] = own[is_token]
        if not np.isfinite(rows[-1]).all():
            raise CaemError(f"{name}.encode gave values that are not finite for {sentence!r}. Mend the encoder.")
    return rows


class WholeSentences(QueryVectors):
    """Queries as a sentence vector and then their tokens' vectors. The encoder is made only when it is needed."""

    def __init__(self, make_encoder: Callable[[], SentenceEncoder], max_words: int, width: int = 0) -> None:
        self.make_encoder = functools.cache(make_encoder)
        self.words = []
        self.vectors = np.zeros((0, width), np.float32)
        self.max_words = max_words
        self._rows: dict[str, TokenVectors] = {}

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        return self.make_encoder().too_long(sentences)

    def keep(self, sentences: Iterable[str], cache_key: object = None, encoder: SentenceEncoder | None = None) -> None:
        """Encodes the sentences once and for all, perhaps with another `encoder`. A `cache_key` keeps them on disk."""
        wanted = sorted(set(sentences))
        path = files.cache_dir() / f"sentences_{files.digest([CACHE_VERSION, cache_key, wanted])}.safetensors"
        stored = {}
        with contextlib.suppress(OSError, CaemError):
            stored = tensors.load(path) if cache_key else {}
        if not stored:
            rows = self._rows_of(wanted, encoder)
            stored = {"rows": np.concatenate(rows), "ends": np.cumsum([len(own) for own in rows])}
            if cache_key:
                tensors.save(path, stored, private=True)
        self._rows |= zip(wanted, np.split(stored["rows"], stored["ends"][:-1]), strict=True)
        self.vectors = np.zeros((0, stored["rows"].shape[1]), np.float32)

    def _rows_of(self, sentences: Sequence[str], encoder: SentenceEncoder | None = None) -> list[TokenVectors]:
        new = sorted(set(sentences) - self._rows.keys(), key=lambda text: (len(text), text))
        fresh: dict[str, TokenVectors] = {}
        for first in tqdm(
            range(0, len(new), SENTENCES_AT_ONCE), "Encoding queries", delay=2, disable=None, leave=False
        ):
            some = new[first : first + SENTENCES_AT_ONCE]
            fresh |= dict(zip(some, encoded_rows(encoder or self.make_encoder(), some), strict=True))
        return [fresh[sentence] if sentence in fresh else self._rows[sentence] for sentence in sentences]

    def sentence_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "batch embedding"]:
        return np.stack([rows[0] for rows in self._rows_of(sentences)])

    def sentences(self, sentences: Iterable[str]) -> Sentences:
        rows = [own[: self.max_words] for own in self._rows_of(list(sentences))]
        if self.width and rows[0].shape[1] != self.width:
            raise CaemError(
                f"The text encoder gives {rows[0].shape[1]} numbers a token, and the model needs {self.width}. "
                "Give the encoder of training."
            )
        vectors = np.concatenate([np.zeros_like(rows[0][:1]), *rows])
        if self.is_scaled:
            vectors = unit_rows(vectors)
        table = TextTable(vectors, np.zeros((len(vectors), CHARACTERS_PER_WORD), np.uint8))
        lengths = np.array([len(own) for own in rows], np.int32)
        return Sentences(table, np.arange(1, len(vectors), dtype=np.int32), lengths, [""])
