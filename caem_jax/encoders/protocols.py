"""What the rest of the package asks of a text encoder."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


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

    @property
    def wording(self) -> str | None:
        """The form in which `match_level` was measured, with {} for a query's words. By default, a query as it is."""
        return None

    def knows_words(self, sentence: str) -> bool:
        """Whether most of the `sentence` is words that the encoder has met. By default it is."""
        return True
