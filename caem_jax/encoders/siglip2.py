"""SigLIP 2's text tower (Tschannen et al., 2025). Its vision tower at a fixed resolution is SigLIP's."""

from caem_jax.encoders.siglip import SiglipText
from caem_jax.encoders.text_tower import TextTower


class Siglip2Text(SiglipText):
    """SigLIP's network with Gemma's tokenizer, which reads many languages. It was trained on lower-case text."""

    _tokenizer = TextTower._tokenizer

    def _padding_id(self) -> int:
        return self._tokenizer.token_to_id("<pad>")

    def _token_ids(self, sentence: str) -> list[int]:
        return TextTower._token_ids(self, sentence.lower())
