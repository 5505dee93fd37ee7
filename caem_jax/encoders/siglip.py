"""The towers of SigLIP (Zhai et al., 2023) and SigLIP 2 (Tschannen et al., 2025). Only their tokenizers differ."""

import functools
import math
import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt8

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.towers import TextTower, VisionTower, as_utf8
from caem_jax.encoders.transformer import (
    TransformerConfig,
    Weights,
    attend,
    dense,
    embed_patches,
    mlp,
    norm,
    pre_norm_layers,
)

_DESIGN = TransformerConfig(heads=12, epsilon=1e-6, activation="gelu_pytorch_tanh")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@functools.partial(jax.jit, static_argnames="design")
def _encode_images(
    weights: Weights, images: UInt8[Array, "batch size size 3"], design: TransformerConfig
) -> Float[Array, "batch hidden"]:
    x = embed_patches(weights, images / 127.5 - 1)
    x += weights["embeddings.patch_embedding.bias"][None, None] + weights["embeddings.position_embedding.weight"][None]
    x = norm(weights, "post_layernorm", pre_norm_layers(weights["layers"], x, design), design)

    # One learnt query pools the patches.
    sources = (jnp.broadcast_to(weights["head.probe"], (len(x), 1, x.shape[-1])), x, x)
    kernels, biases = (jnp.split(weights[f"head.attention.in_proj_{part}"], 3) for part in ("weight", "bias"))
    q, k, v = (source @ w.T + b[None, None] for source, w, b in zip(sources, kernels, biases, strict=True))
    pooled = dense(weights, "head.attention.out_proj", attend(q, k, v, design))
    return (pooled + mlp(weights, "head.mlp", norm(weights, "head.layernorm", pooled, design), design))[:, 0]


@functools.partial(jax.jit, static_argnames="design")
def _encode_text(
    weights: Weights, embedded: Float[Array, "batch tokens hidden"], design: TransformerConfig
) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
    """SigLIP was trained on padded text without a mask, and reads its last place."""
    x = embedded + weights["embeddings.position_embedding.weight"][None]
    x = norm(weights, "final_layer_norm", pre_norm_layers(weights["layers"], x, design), design)
    return x, dense(weights, "head", x[:, -1:])[:, 0]


class SiglipText(TextTower):
    """SigLIP's text tower, which reads lower-case English without punctuation."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = "float32") -> None:
        super().__init__(pretrained, dtype)
        self._design = _DESIGN.updated(pretrained.tower_config("text"))
        self.width, self.token_width = pretrained.shape("text_model.head.weight")
        self.length, _ = pretrained.shape("text_model.embeddings.position_embedding.weight")

    def _apply(
        self, embedded: Float[Array, "batch tokens hidden"], mask: Bool[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
        return _encode_text(self._weights, embedded, self._design)

    def _padded_length(self, longest: int) -> int:
        return self.length

    def _padding_id(self) -> int:
        return self._pieces.eos_id()

    def _token_ids(self, sentence: str) -> list[int]:
        text = " ".join(as_utf8(sentence).lower().translate(_NO_PUNCTUATION).split())
        return self._pieces.encode(text, add_eos=True)

    @functools.cached_property
    def _pieces(self) -> Any:
        return self._pretrained.pieces("spiece.model")


class SiglipVision(VisionTower):
    """SigLIP's vision tower, which sees the whole frame, squeezed into a square."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = None) -> None:
        super().__init__(pretrained, dtype)
        self._design = _DESIGN.updated(pretrained.tower_config("vision"))
        patches, self.width = pretrained.shape("vision_model.embeddings.position_embedding.weight")
        side = math.isqrt(patches) * pretrained.shape("vision_model.embeddings.patch_embedding.weight")[-1]
        self._side = pretrained.tower_config("vision").get("image_size", side)  # 384 is no multiple of 14.

    def prepare(self, picture: Any) -> UInt8[np.ndarray, "size size 3"]:
        return np.asarray(picture.resize((self._side, self._side), self._resample))

    def _apply(self, frames: UInt8[Array, "batch size size 3"]) -> Float[Array, "batch width"]:
        return _encode_images(self._weights, frames, self._design)


_PIECES = "tokenizer.model"


class Siglip2Text(SiglipText):
    """SigLIP's network with Gemma's tokenizer, which reads many languages. It was trained on lower-case text.

    The published checkpoints hold that tokenizer twice. SentencePiece's file loads in a tenth of a second, and
    tokenizer.json in several seconds, but a folder that transformers saved may hold only the second.
    """

    @functools.cached_property
    def _pieces(self) -> Any:
        return self._pretrained.pieces(_PIECES) if self._pretrained.has(_PIECES) else None

    def _padding_id(self) -> int:
        return self._pieces.pad_id() if self._pieces else self._tokenizer.token_to_id("<pad>")

    def _token_ids(self, sentence: str) -> list[int]:
        if self._pieces:
            return self._pieces.encode(as_utf8(sentence).lower(), add_eos=True)
        return TextTower._token_ids(self, sentence.lower())
