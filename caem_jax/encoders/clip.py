"""The two towers of CLIP (Radford et al., 2021). X-CLIP's text tower is read as CLIP's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt8

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.towers import TextTower, VisionTower
from caem_jax.encoders.transformer import TransformerConfig, Weights, embed_patches, norm, pre_norm_layers, project

_TEXT_DESIGN = TransformerConfig(heads=8, epsilon=1e-5, activation="quick_gelu")
_VISION_DESIGN = _TEXT_DESIGN._replace(heads=12)
_WIDTH = 512
_PIXELS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}


@functools.partial(jax.jit, static_argnames="design")
def _encode_text(
    weights: Weights,
    embedded: Float[Array, "batch tokens hidden"],
    mask: Bool[Array, "batch tokens"],
    design: TransformerConfig,
) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
    """A token sees only those before it, so padding changes nothing, and the end token sums up the sentence."""
    x = embedded + weights["embeddings.position_embedding.weight"][None, : mask.shape[1]]
    x = norm(weights, "final_layer_norm", pre_norm_layers(weights["layers"], x, design, causal=True), design)
    end = jnp.take_along_axis(x, mask.sum(axis=1)[:, None, None] - 1, axis=1)
    return x, project(end, weights["projection"])[:, 0]


@functools.partial(jax.jit, static_argnames="design")
def _encode_images(
    weights: Weights, images: UInt8[Array, "batch size size 3"], design: TransformerConfig
) -> Float[Array, "batch width"]:
    patches = embed_patches(weights, (images / 255 - weights["image_mean"]) / weights["image_std"])
    first = jnp.broadcast_to(weights["embeddings.class_embedding"], (len(images), 1, patches.shape[-1]))
    x = jnp.concatenate([first, patches], axis=1) + weights["embeddings.position_embedding.weight"][None]
    x = pre_norm_layers(weights["layers"], norm(weights, "pre_layrnorm", x, design), design)  # So it is spelt there.
    return project(norm(weights, "post_layernorm", x[:, :1], design), weights["projection"])[:, 0]


class ClipText(TextTower):
    """CLIP's text tower."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = "float32") -> None:
        super().__init__(pretrained, dtype)
        config = pretrained.tower_config("text")
        self._design = _TEXT_DESIGN.updated(config)
        self.width = pretrained.config.get("projection_dim", _WIDTH)
        self.token_width = config.get("hidden_size", _WIDTH)
        self.length = config.get("max_position_embeddings", 77)

    def _read_weights(self) -> Weights:
        return super()._read_weights() | {"projection": self._pretrained.tensor("text_projection.weight")}

    def _apply(
        self, embedded: Float[Array, "batch tokens hidden"], mask: Bool[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
        return _encode_text(self._weights, embedded, mask, self._design)


class ClipVision(VisionTower):
    """CLIP's vision tower, which sees the square in the middle of the frame."""

    def __init__(self, pretrained: Pretrained, dtype: str | None = None) -> None:
        super().__init__(pretrained, dtype)
        config = pretrained.tower_config("vision")
        self._design = _VISION_DESIGN.updated(config)
        self._side = config.get("image_size", 224)
        self.width = pretrained.config.get("projection_dim", _WIDTH)

    def prepare(self, picture: Any) -> UInt8[np.ndarray, "size size 3"]:
        width, height = (length * self._side // min(picture.size) for length in picture.size)
        left = (width - self._side) // 2
        top = (height - self._side) // 2
        resized = picture.resize((width, height), self._resample)
        return np.asarray(resized.crop((left, top, left + self._side, top + self._side)))

    def _read_weights(self) -> Weights:
        pixels = {
            name: np.array(self._preprocessing.get(name, usual), np.float32).reshape(1, 1, 1, -1)
            for name, usual in _PIXELS.items()
        }
        return super()._read_weights() | pixels | {"projection": self._pretrained.tensor("visual_projection.weight")}

    def _apply(self, frames: UInt8[Array, "batch size size 3"]) -> Float[Array, "batch width"]:
        return _encode_images(self._weights, frames, self._design)
