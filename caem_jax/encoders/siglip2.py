"""SigLIP 2's text tower (Tschannen et al., 2025). Its vision tower at a fixed resolution is SigLIP's."""

import functools
from typing import Any

from caem_jax.encoders.siglip import SiglipText
from caem_jax.encoders.text_tower import TextTower, as_utf8

_PIECES = "tokenizer.model"


class Siglip2Text(SiglipText):
    """SigLIP's network with Gemma's tokenizer, which reads many languages. It was trained on lower-case text.

    The published checkpoints hold that tokenizer twice. SentencePiece's file loads in a tenth of a second, and
    tokenizer.json in several seconds, but a folder that transformers saved may hold only the second.
    """

    @functools.cached_property
    def _pieces(self) -> Any:
        return self._read_pieces(_PIECES) if self._pretrained.has(_PIECES) else None

    def _padding_id(self) -> int:
        return self._pieces.pad_id() if self._pieces else self._tokenizer.token_to_id("<pad>")

    def _token_ids(self, sentence: str) -> list[int]:
        if self._pieces:
            return self._pieces.encode(as_utf8(sentence).lower(), add_eos=True)
        return TextTower._token_ids(self, sentence.lower())
