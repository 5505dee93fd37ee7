"""SigLIP's two towers (Zhai et al., 2023), as pure functions of the published weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt8

Weights = dict[str, Any]


def _dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][None, None]


def _norm(weights: Weights, name: str, x: Array) -> Array:
    standard = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=1e-6)
    return standard * weights[f"{name}.weight"][None, None] + weights[f"{name}.bias"][None, None]


def _mlp(weights: Weights, name: str, x: Array) -> Array:
    return _dense(weights, f"{name}.fc2", jax.nn.gelu(_dense(weights, f"{name}.fc1", x)))


def _attend(q: Array, k: Array, v: Array, heads: int) -> Array:
    return jax.nn.dot_product_attention(*(x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))).reshape(q.shape)


def _transformer(layers: Weights, x: Float[Array, "b n h"], heads: int) -> Float[Array, "b n h"]:
    def layer(x: Array, weights: Weights) -> tuple[Array, None]:
        normed = _norm(weights, "layer_norm1", x)
        q, k, v = (_dense(weights, f"self_attn.{name}_proj", normed) for name in "qkv")
        x += _dense(weights, "self_attn.out_proj", _attend(q, k, v, heads))
        return x + _mlp(weights, "mlp", _norm(weights, "layer_norm2", x)), None

    return jax.lax.scan(layer, x, layers)[0]


def image_side(weights: Weights) -> int:
    return (
        math.isqrt(len(weights["embeddings.position_embedding.weight"]))
        * weights["embeddings.patch_embedding.weight"].shape[-1]
    )


@functools.partial(jax.jit, static_argnames="heads")
def encode_images(weights: Weights, images: UInt8[Array, "b s s 3"], heads: int) -> Float[Array, "b h"]:
    kernel = weights["embeddings.patch_embedding.weight"]
    batch, patch = len(images), kernel.shape[-1]
    across = images.shape[1] // patch
    patches = (images / 127.5 - 1).reshape(batch, across, patch, across, patch, 3)
    x = jnp.einsum("brycxk,hkyx->brch", patches, kernel).reshape(batch, across**2, -1)
    x += weights["embeddings.patch_embedding.bias"][None, None] + weights["embeddings.position_embedding.weight"][None]
    x = _norm(weights, "post_layernorm", _transformer(weights["layers"], x, heads))

    # One learnt query pools the patches.
    sources = (jnp.broadcast_to(weights["head.probe"], (batch, 1, x.shape[-1])), x, x)
    kernels, biases = (jnp.split(weights[f"head.attention.in_proj_{part}"], 3) for part in ("weight", "bias"))
    q, k, v = (source @ w.T + b[None, None] for source, w, b in zip(sources, kernels, biases, strict=True))
    pooled = _dense(weights, "head.attention.out_proj", _attend(q, k, v, heads))
    return (pooled + _mlp(weights, "head.mlp", _norm(weights, "head.layernorm", pooled)))[:, 0]


@functools.partial(jax.jit, static_argnames="heads")
def encode_tokens(weights: Weights, tokens: Int[Array, "b n"], heads: int) -> Float[Array, "b h"]:
    """SigLIP was trained on padded text without a mask, and reads its last place."""
    x = weights["embeddings.token_embedding.weight"][tokens] + weights["embeddings.position_embedding.weight"][None]
    last = _transformer(weights["layers"], x, heads)[:, -1:]
    return _dense(weights, "head", _norm(weights, "final_layer_norm", last))[:, 0]
