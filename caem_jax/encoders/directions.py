"""Turns a sentence into one direction in the space that it shares with the frames."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError, quoted

# Some frames are close to every sentence. Subtracting the mean of sentences that say nothing takes that lead away.
GENERIC_SENTENCES = tuple(
    f"{someone} {does}"
    for someone in ("a person", "someone")
    for does in (
        *(f"{verb} something" for verb in ("does", "holds", "looks at", "uses", "takes", "touches", "has")),
        *("puts something somewhere", "starts doing something", "is doing a thing", "moves", "goes somewhere"),
        *("is somewhere", "is there", "is in a place", "is seen"),
    )
)


class Directions(SentenceEncoder):
    """Gives another encoder's sentence vectors, less their generic part and at unit length, and no tokens."""

    def __init__(self, encoder: SentenceEncoder, *, centred: bool = True) -> None:
        self.encoder, self._centred = encoder, centred

    def _unit_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "b s"]:
        return _unit(np.asarray(self.encoder.encode(sentences).sentence, np.float32))

    @functools.cached_property
    def _generic(self) -> Float[np.ndarray, " s"]:
        return self._unit_vectors(GENERIC_SENTENCES).mean(axis=0)

    @property
    def width(self) -> int:
        return getattr(self.encoder, "width", None) or len(self._generic)

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        return self.encoder.too_long(sentences)

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        vectors = self._unit_vectors(sentences)
        if self._centred:
            vectors = _unit(vectors - self._generic)
        return EncodedSentences(vectors[:, None][:, :0], np.zeros((len(vectors), 0), bool), vectors)


def warn_of_cut(encoder: SentenceEncoder, sentences: Sequence[str]) -> None:
    if cut := encoder.too_long(sorted(set(sentences))):
        count = "A query is" if len(cut) == 1 else f"{len(cut):,} queries are"
        warnings.warn(f"{count} longer than the text encoder reads, and cut: {quoted(cut[0])}.", stacklevel=3)


def require_same_width(encoder: str, own: int, source: str, width: int) -> None:
    if own != width:
        raise CaemError(
            f"{source}: {width} wide, but the sentences of {encoder} are {own} wide, so they cannot be compared. "
            "Give the text encoder of the model that made the features."
        )


def _unit(vectors: Float[np.ndarray, "b s"]) -> Float[np.ndarray, "b s"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
