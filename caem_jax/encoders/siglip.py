"""The two towers of SigLIP (Zhai et al., 2023). SigLIP 2 has the same networks, and another tokenizer."""

import functools
import math
import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.text_tower import TextTower, as_utf8
from caem_jax.encoders.transformer import Design, Weights, attend, dense, embed_patches, mlp, norm, pre_norm_layers
from caem_jax.encoders.vision_tower import VisionTower
from caem_jax.errors import CaemError

_DESIGN = Design(heads=12, epsilon=1e-6, activation="gelu_pytorch_tanh")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def image_side(weights: Weights) -> int:
    return (
        math.isqrt(len(weights["embeddings.position_embedding.weight"]))
        * weights["embeddings.patch_embedding.weight"].shape[-1]
    )


def encode_images(weights: Weights, images: UInt8[Array | np.ndarray, "b s s 3"], heads: int) -> Float[Array, "b h"]:
    return _encode_images(weights, images, _DESIGN._replace(heads=heads))


def encode_tokens(weights: Weights, tokens: Int[Array | np.ndarray, "b n"], heads: int) -> Float[Array, "b h"]:
    embedded = weights["embeddings.token_embedding.weight"][tokens]
    return _encode_text(weights, embedded, _DESIGN._replace(heads=heads))[1]


@functools.partial(jax.jit, static_argnames="design")
def _encode_images(weights: Weights, images: UInt8[Array, "b s s 3"], design: Design) -> Float[Array, "b h"]:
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
    weights: Weights, embedded: Float[Array, "b n h"], design: Design
) -> tuple[Float[Array, "b n h"], Float[Array, "b s"]]:
    """SigLIP was trained on padded text without a mask, and reads its last place."""
    x = embedded + weights["embeddings.position_embedding.weight"][None]
    x = norm(weights, "final_layer_norm", pre_norm_layers(weights["layers"], x, design), design)
    return x, dense(weights, "head", x[:, -1:])[:, 0]


class SiglipText(TextTower):
    """Reads lower-case English without punctuation."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self._design = _DESIGN.updated(pretrained.tower_config("text"))
        self.width, self.token_width = pretrained.shape("text_model.head.weight")
        self.length, _ = pretrained.shape("text_model.embeddings.position_embedding.weight")

    def _apply(
        self, embedded: Float[Array, "b n h"], mask: Bool[Array, "b n"]
    ) -> tuple[Float[Array, "b n h"], Float[Array, "b s"]]:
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
        return self._read_pieces("spiece.model")

    def _read_pieces(self, name: str) -> Any:
        import sentencepiece

        path = self._pretrained.file(name)
        try:
            return sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise CaemError(f"{path} is no tokenizer ({error}). Download it again.") from error


class SiglipVision(VisionTower):
    """Sees the whole frame, squeezed into a square."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = None) -> None:
        super().__init__(pretrained, dtype)
        self._design = _DESIGN.updated(pretrained.tower_config("vision"))
        patches, self.width = pretrained.shape("vision_model.embeddings.position_embedding.weight")
        side = math.isqrt(patches) * pretrained.shape("vision_model.embeddings.patch_embedding.weight")[-1]
        self._side = pretrained.tower_config("vision").get("image_size", side)  # 384 is no multiple of 14.

    def prepare(self, picture: Any) -> UInt8[np.ndarray, "s s 3"]:
        return np.asarray(picture.resize((self._side, self._side), self._resample))

    def _apply(self, frames: UInt8[Array, "b s s 3"]) -> Float[Array, "b d"]:
        return _encode_images(self._weights, frames, self._design)
