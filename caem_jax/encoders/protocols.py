"""What the rest of the package asks of an encoder, and a sentence as one direction in the frames' space."""

import abc
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.errors import CaemError, quoted

MAX_CHARACTERS = 10_000


class EncodedSentences(NamedTuple):
    """What a text encoder gives for b sentences of up to l tokens.

    Attributes:
        tokens: [batch, tokens, embedding], each token's vector in its context.
        mask: [batch, tokens], true for a token and false for padding.
        sentence: [batch, width], one vector for each sentence.
    """

    tokens: Float[np.ndarray, "batch words embedding"]
    mask: Bool[np.ndarray, "batch words"]
    sentence: Float[np.ndarray, "batch width"]


class SentenceEncoder(abc.ABC):
    """A frozen text encoder. Name a subclass in `data.text_encoder`; as a dataclass, its fields are its options."""

    @abc.abstractmethod
    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        """Encodes any number of sentences. A sentence's vectors must not depend on the others."""

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        """Those of the `sentences` that `encode` cuts, of which the user is then warned. By default there are none."""
        return []

    @property
    def match_level(self) -> float | None:
        """The similarity from which a short clip shows a sentence, if that was measured. By default it was not."""
        return None

    def knows_words(self, sentence: str) -> bool:
        """Whether most of the `sentence` is words that the encoder has met. By default it is."""
        return True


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
    """

    def __init__(self, encoder: SentenceEncoder, generic: Sequence[str] = GENERIC_SENTENCES, part: str = "own") -> None:
        self.encoder = encoder
        self._generic_sentences = generic
        self._part = part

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

    @property
    def match_level(self) -> float | None:
        return self.encoder.match_level

    def knows_words(self, sentence: str) -> bool:
        return self.encoder.knows_words(sentence)

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        vectors = self._unit_vectors(sentences)
        if self._generic_sentences:
            generic = self.generic_vector[None]
            shares = vectors @ generic.T / np.sum(generic**2) if self._part == "own" else 1
            vectors = _unit(vectors - shares * generic)
        return EncodedSentences(vectors[:, None][:, :0], np.zeros((len(vectors), 0), bool), vectors)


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
