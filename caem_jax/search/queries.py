"""Turns a sentence into a direction in the space of the rows."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.encoders.text_tower import TextTower
from caem_jax.errors import CaemError, quoted
from caem_jax.search.ranking import unit

MAX_CHARACTERS = 10_000
# Some frames are close to every sentence. Subtracting the mean of sentences that say nothing takes that lead away.
GENERIC_SENTENCES = (
    "someone does something",
    "someone holds something",
    "someone goes somewhere",
    "a person is there",
    "a person uses something",
    "a person looks at something",
    "something happens",
    "something moves",
    "something is there",
    "a thing is in a place",
    "a place is seen",
    "a view of something",
)


def check_queries(queries: Sequence[str]) -> None:
    if isinstance(queries, str):
        raise CaemError("Give a list of queries, not one string.")
    for query in queries:
        if not isinstance(query, str) or not any(character.isalnum() for character in query):
            raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        if len(query) > MAX_CHARACTERS:
            raise CaemError(f"The query {quoted(query)} has over {MAX_CHARACTERS:,} characters. Give one sentence.")


def generic_vector(encoder: TextTower) -> Float[np.ndarray, " d"]:
    return unit(encoder.sentence_vectors(GENERIC_SENTENCES)).mean(axis=0)


def directions(
    encoder: TextTower, queries: Sequence[str], generic: Float[np.ndarray, " d"]
) -> Float[np.ndarray, "q d"]:
    for query in encoder.too_long(queries):
        warnings.warn(f"The query {quoted(query)} was cut to the encoder's {encoder.length} tokens.", stacklevel=2)
    return centred(encoder.sentence_vectors(queries), generic)


def centred(sentences: Float[np.ndarray, "q d"], generic: Float[np.ndarray, " d"]) -> Float[np.ndarray, "q d"]:
    return unit(unit(sentences) - generic)
