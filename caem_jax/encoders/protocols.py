"""What the rest of the package asks of an encoder."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8


class EncodedSentences(NamedTuple):
    """What a text encoder gives for b sentences of up to l tokens.

    Attributes:
        tokens: [b, l, e], each token's vector in its context.
        mask: [b, l], true for a token and false for padding.
        sentence: [b, s], one vector for each sentence.
    """

    tokens: Float[np.ndarray, "b l e"]
    mask: Bool[np.ndarray, "b l"]
    sentence: Float[np.ndarray, "b s"]


class SentenceEncoder(abc.ABC):
    """A frozen text encoder. Name a subclass in `data.text_encoder`; as a dataclass, its fields are its options."""

    @abc.abstractmethod
    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        """Encodes any number of sentences. A sentence's vectors must not depend on the others."""

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        """Those of the `sentences` that `encode` cuts, of which the user is then warned. By default there are none."""
        return []


class FrameEncoder(abc.ABC):
    """A frozen image encoder, which turns each frame into one feature row.

    Attributes:
        width: The width of a row.
    """

    width: int

    @abc.abstractmethod
    def prepare(self, picture: Any) -> UInt8[np.ndarray, "s s 3"]:
        """Resizes and crops an upright RGB `PIL.Image`. It runs on the thread that decodes."""

    @abc.abstractmethod
    def encode(self, frames: UInt8[np.ndarray, "b s s 3"]) -> Float[np.ndarray, "b d"]:
        """Encodes prepared frames. A frame's row must not depend on the others."""
