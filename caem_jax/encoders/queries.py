"""A user's query: its checks, its direction in the frames' space, and the words that a picture must bear out."""

import functools
import string
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from jaxtyping import Float

from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError, quoted

MAX_CHARACTERS = 10_000
_MOST_THINGS = 12  # Each costs two more sentences to encode.
_GENERIC_SHARE = 0.6  # of a worded query. Without all of its generic part, nothing would be left of "people".
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_ARTICLES = {"a", "an", "the"}
_FUNCTION_WORDS = """
    about above across after against along am among and another any are around as at be because been before behind being
    below beside between both but by can could did do does down during each for from had has have he her here hers
    herself him himself his how i if in inside into is it its itself just may me more most much my near no nor not of
    off on once one only onto or other others our out outside over own same several she should so some someone
    something such than that their them then there these they this those through to too towards under until up upon us
    very was we were what when where which while who whom whose why will with within without would you your
"""
_NAMES_NOTHING = frozenset([*_FUNCTION_WORDS.split(), *string.ascii_lowercase])  # as the s of "dog's"

# Some frames are close to every sentence. Taking out what sentences that say nothing have in common removes that lead.
GENERIC_SENTENCES = (
    *("someone does something", "someone holds something", "someone goes somewhere"),
    *("a person is there", "a person uses something", "a person looks at something"),
    *("something happens", "something moves", "something is there"),
    *("a thing is in a place", "a place is seen", "a view of something"),
)


class Directions(SentenceEncoder):
    """Gives another encoder's sentence vectors, less their generic part and at unit length, and no tokens.

    Args:
        encoder: Gives the vectors.
        generic: Sentences that say nothing.
        part: "own" takes out as much of their mean as the sentence has, and "whole" subtracts all of it.
        share: How much of that part goes.
    """

    def __init__(
        self, encoder: SentenceEncoder, generic: Sequence[str] = GENERIC_SENTENCES, part: str = "own", share: float = 1
    ) -> None:
        self.encoder = encoder
        self._generic_sentences = generic
        self._part = part
        self._share = share

    def _unit_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "batch width"]:
        return _unit(np.asarray(self.encoder.encode(sentences).sentence, np.float32))

    @functools.cached_property
    def generic_vector(self) -> Float[np.ndarray, " width"]:
        return self._unit_vectors(self._generic_sentences).mean(axis=0)

    @property
    def width(self) -> int:
        return getattr(self.encoder, "width", None) or len(self.generic_vector)

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        return self.encoder.too_long(sentences)

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        vectors = self._unit_vectors(sentences)
        if self._generic_sentences:
            generic = self.generic_vector[None]
            shares = vectors @ generic.T / np.sum(generic**2) if self._part == "own" else 1
            vectors = _unit(vectors - self._share * shares * generic)
        return EncodedSentences(vectors[:, None][:, :0], np.zeros((len(vectors), 0), bool), vectors)


class EncodedQuery(NamedTuple):
    """What the zero-shot rule looks for.

    Attributes:
        direction: At unit length.
        generic: The mean of the generic sentences. Empty footage is far from it.
        level: The encoder's `match_level`.
        is_known: Whether the encoder knows most of the words.
        things: The words that name something, if the encoder has a `wording`.
        counterfactuals: Encodes the directions of each of those alone, and of the sentence without it.
    """

    direction: Float[np.ndarray, " width"]
    generic: Float[np.ndarray, " width"] | None = None
    level: float | None = None
    is_known: bool = True
    things: tuple[str, ...] = ()
    counterfactuals: Callable[[], Float[np.ndarray, "2 things width"]] | None = None

    @property
    def things_named(self) -> int:
        """Chinese has no spaces, and names about one thing in two signs."""
        counts = [max(len(regex.findall(r"\p{Han}", thing)) // 2, 1) for thing in self.things]
        return min(max(sum(counts), 1), _MOST_THINGS)


class QueryReader:
    """Encodes queries for the zero-shot rule. With a `wording`, their case, articles and punctuation do not count."""

    def __init__(self, encoder: SentenceEncoder) -> None:
        self.encoder = encoder
        self.generic_sentences = [self._worded(sentence) for sentence in GENERIC_SENTENCES]
        self.directions = Directions(encoder, self.generic_sentences, share=_GENERIC_SHARE if encoder.wording else 1)

    def read(self, queries: Sequence[str]) -> list[EncodedQuery]:
        directions = self.directions.encode([*map(self._worded, queries)]).sentence if len(queries) else ()
        return [self.with_direction(query, direction) for query, direction in zip(queries, directions, strict=True)]

    def with_direction(self, query: str, direction: Float[np.ndarray, " width"]) -> EncodedQuery:
        named = dict.fromkeys(word for word in _plain_words(query) if word not in _NAMES_NOTHING)
        things = tuple(named)[:_MOST_THINGS] if self.encoder.wording else ()
        counterfactuals = functools.cache(functools.partial(self._counterfactuals, query, things))
        generic = self.directions.generic_vector
        return EncodedQuery(
            direction, generic, self.encoder.match_level, self.knows_words(query), things, counterfactuals
        )

    def knows_words(self, query: str) -> bool:
        if self.encoder.match_level is None:
            return True
        return self.encoder.knows_words(" ".join(_plain_words(query)) if self.encoder.wording else query)

    def too_long(self, queries: Sequence[str]) -> list[str]:
        return [query for query in queries if self.encoder.too_long([self._worded(query)])]

    def _worded(self, query: str) -> str:
        return self.encoder.wording.format(" ".join(_plain_words(query))) if self.encoder.wording else query

    def _counterfactuals(self, query: str, things: Sequence[str]) -> Float[np.ndarray, "2 things width"]:
        without = [" ".join(word for word in _plain_words(query) if word != thing) for thing in things]
        vectors = self.directions.encode([*map(self._worded, [*things, *without])]).sentence
        return vectors.reshape(2, len(things), -1)


def _plain_words(query: str) -> list[str]:
    words = _WORD.findall(unicodedata.normalize("NFKC", query).lower())
    return [word for word in words if word not in _ARTICLES] or words


def require_list(queries: Sequence[Any]) -> None:
    if isinstance(queries, str):
        raise CaemError("Give a list of queries, not one string.")


def require_sentences(queries: Sequence[str]) -> None:
    require_list(queries)
    for query in queries:
        if not isinstance(query, str) or not any(character.isalnum() for character in query):
            raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        if len(query) > MAX_CHARACTERS:
            raise CaemError(f"The query {quoted(query)} has over {MAX_CHARACTERS:,} characters. Give one sentence.")


def warn_of_cut(too_long: Callable[[Sequence[str]], list[str]], sentences: Sequence[str]) -> None:
    if cut := too_long(sorted(set(sentences))):
        count = "A query is" if len(cut) == 1 else f"{len(cut):,} queries are"
        warnings.warn(f"{count} longer than the text encoder reads, and cut: {quoted(cut[0])}.", stacklevel=3)


def require_same_width(encoder: str, own: int, source: str, width: int) -> None:
    if own != width:
        raise CaemError(
            f"{source}: {width} wide, but the sentences of {encoder} are {own} wide, so they cannot be compared. "
            "Give the text encoder of the model that made the features."
        )


def _unit(vectors: Float[np.ndarray, "batch width"]) -> Float[np.ndarray, "batch width"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
