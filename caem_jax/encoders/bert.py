"""BERT (Devlin et al., 2019), and the models that share its network: DistilBERT, RoBERTa, XLM-R, MiniLM and E5."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.towers import TextTower, as_utf8
from caem_jax.encoders.transformer import TransformerConfig, Weights, mlp, norm, self_attention
from caem_jax.errors import CaemError

_DESIGN = TransformerConfig(heads=12, epsilon=1e-12, activation="gelu")
_DISTILBERT_KEYS = {"dim": "hidden_size", "n_heads": "num_attention_heads", "activation": "hidden_act"}
_TABLE = "embeddings.word_embeddings.weight"
_PIECES = "sentencepiece.bpe.model"
_START, _END, _UNKNOWN = 0, 2, 3  # XLM-R's ids. Every other is one more than its piece's.
# From the names in the family's checkpoints to those of the shared layers, applied in this order.
_RENAMINGS = {
    r"^(bert|distilbert|roberta)\.": "",
    r"^(encoder|transformer)\.layer\.": "layers.",
    r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_lin)": r"self_attn.\1_proj",
    r"attention\.(output\.dense|out_lin)": "self_attn.out_proj",
    r"attention\.output\.LayerNorm|sa_layer_norm": "layer_norm1",
    r"intermediate\.dense|ffn\.lin1": "mlp.fc1",
    r"output\.dense|ffn\.lin2": "mlp.fc2",
    r"output\.LayerNorm|output_layer_norm": "layer_norm2",
    r"gamma$": "weight",
    r"beta$": "bias",
}


def _rename(name: str) -> str | None:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name if name.startswith(("embeddings.", "layers.")) and name != _TABLE else None


@functools.partial(jax.jit, static_argnames=("design", "first_token", "unit_length"))
def _encode_text(
    weights: Weights,
    embedded: Float[Array, "batch tokens hidden"],
    mask: Bool[Array, "batch tokens"],
    design: TransformerConfig,
    first_token: bool,
    unit_length: bool,
) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch hidden"]]:
    def layer(x: Array, weights: Weights) -> tuple[Array, None]:
        x = norm(weights, "layer_norm1", x + self_attention(weights, x, design, mask, causal=False), design)
        return norm(weights, "layer_norm2", x + mlp(weights, "mlp", x, design), design), None

    x = norm(weights, "embeddings.LayerNorm", embedded + weights["positions"][None, : mask.shape[1]], design)
    x = jax.lax.scan(layer, x, weights["layers"])[0]
    sentence = x[:, 0] if first_token else x.mean(axis=1, where=mask[..., None])
    return x, sentence / jnp.linalg.norm(sentence, axis=1, keepdims=True) if unit_length else sentence


class BertText(TextTower):
    """A BERT-like encoder. It takes the mean of the tokens, unless its sentence-transformers files differ."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = "float32") -> None:
        super().__init__(pretrained, dtype)
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in pretrained.config.items()}
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise CaemError(f"{self.description['model']} uses relative positions. Give a model with absolute ones.")
        self._design = _DESIGN.updated(config)
        self.width = self.token_width = config.get("hidden_size", 768)
        # RoBERTa counts positions from just after its padding token's id.
        self._first_position = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
        positions = config.get("max_position_embeddings", 512) - self._first_position
        self.length = min(
            pretrained.settings("sentence_bert_config.json").get("max_seq_length") or positions, positions
        )
        self._first_token = bool(pretrained.settings("1_Pooling/config.json").get("pooling_mode_cls_token"))
        self._unit_length = any(part["type"].endswith("Normalize") for part in pretrained.settings("modules.json"))

    @functools.cached_property
    def _table(self) -> str:  # type: ignore[override]
        return next((name for name in self._pretrained.names() if name.endswith(_TABLE)), _TABLE)

    @functools.cached_property
    def _pieces(self) -> Any:
        """XLM-R's tokenizer, which multilingual models share. Its tokenizer.json takes 2 s and 340 MB to load."""
        is_as_published = self._pretrained.has(_PIECES) and not self._pretrained.has("added_tokens.json")
        return self._pretrained.pieces(_PIECES) if is_as_published else None

    def _token_ids(self, sentence: str) -> list[int]:
        if self._pieces is None:
            return super()._token_ids(sentence)
        return [_START, *(piece + 1 if piece else _UNKNOWN for piece in self._pieces.encode(as_utf8(sentence))), _END]

    def _read_weights(self) -> Weights:
        weights = self._pretrained.read(_rename, "layers.")
        positions = weights.pop("embeddings.position_embeddings.weight")[self._first_position :]
        types = weights.pop("embeddings.token_type_embeddings.weight", None)
        if types is not None:
            positions = positions + types[:1]
        return weights | {"positions": positions}

    def _apply(
        self, embedded: Float[Array, "batch tokens hidden"], mask: Bool[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
        return _encode_text(self._weights, embedded, mask, self._design, self._first_token, self._unit_length)
