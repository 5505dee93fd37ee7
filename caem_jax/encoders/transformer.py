"""The layers that the towers share, as pure functions of weights under their published names."""

import contextlib
import functools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from caem_jax.devices import matmul_precision
from caem_jax.errors import CaemError

Weights = dict[str, Any]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
}


class TransformerConfig(NamedTuple):
    """What the weights' shapes do not tell of a tower."""

    heads: int
    epsilon: float
    activation: str

    def updated(self, config: dict[str, Any]) -> "TransformerConfig":
        """With the values of a config.json, which leaves out those that are its family's default."""
        activation = config.get("hidden_act", self.activation)
        if activation not in _ACTIVATIONS:
            raise CaemError(f"The encoder uses the activation {activation}. Give one with {', '.join(_ACTIVATIONS)}.")
        return TransformerConfig(
            config.get("num_attention_heads", self.heads), config.get("layer_norm_eps", self.epsilon), activation
        )


def dense(weights: Weights, name: str, x: Float[Array, "batch tokens inputs"]) -> Float[Array, "batch tokens outputs"]:
    return project(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"][None, None]


def project(x: Float[Array, "batch tokens inputs"], kernel: Any) -> Float[Array, "batch tokens outputs"]:
    """The product runs in the type that `MatmulType` gave the kernel. Its sum, like all else, stays float32."""
    if kernel.dtype != jnp.uint16:
        return jnp.einsum("bni,oi->bno", x, kernel)
    flat = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    return jnp.matmul(flat, kernel.view(jnp.bfloat16), preferred_element_type=jnp.float32).reshape(*x.shape[:2], -1)


class MatmulType:
    """The type in which a tower multiplies. None asks for bfloat16 where the hardware has it, and else float32."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype = dtype

    @property
    def are_exact(self) -> bool:
        return jnp.dtype(self._dtype or ("bfloat16" if _has_bfloat16() else "float32")) == jnp.float32

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """An accelerator would otherwise round the operands of float32 matrix multiplications."""
        return matmul_precision("highest" if self.are_exact else "default")

    def with_kernels(self, weights: Weights) -> Weights:
        """Only the layers' kernels are rounded. They hold nearly all of the work.

        They are also turned, and kept as their bits. On a CPU, XLA has a fast product only for two plain matrices, and
        it would widen a whole stack of bfloat16 to take one layer from it.
        """
        layers = weights["layers"]
        for name in (name for name in layers if layers[name].ndim == 3 and not self.are_exact):
            layers[name] = np.ascontiguousarray(layers[name].astype(jnp.bfloat16).swapaxes(1, 2)).view(np.uint16)
        return weights


@functools.cache
def _has_bfloat16() -> bool:
    """A processor without these instructions would only emulate them, which is slower than float32."""
    processor = pathlib.Path("/proc/cpuinfo")
    return jax.default_backend() != "cpu" or (processor.exists() and "avx512_bf16" in processor.read_text())


def norm(
    weights: Weights, name: str, x: Float[Array, "batch tokens hidden"], design: TransformerConfig
) -> Float[Array, "batch tokens hidden"]:
    standard = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=design.epsilon)
    return standard * weights[f"{name}.weight"][None, None] + weights[f"{name}.bias"][None, None]


def mlp(
    weights: Weights, name: str, x: Float[Array, "batch tokens hidden"], design: TransformerConfig
) -> Float[Array, "batch tokens hidden"]:
    return dense(weights, f"{name}.fc2", _ACTIVATIONS[design.activation](dense(weights, f"{name}.fc1", x)))


def attend(
    q: Array, k: Array, v: Array, design: TransformerConfig, mask: Array | None = None, causal: bool = False
) -> Array:
    """Written out with the heads first, which takes half the time of `jax.nn.dot_product_attention` on a CPU."""
    q, k, v = (x.reshape(*x.shape[:2], design.heads, -1).swapaxes(1, 2) for x in (q, k, v))
    logits = (q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3)
    if mask is not None:
        logits = jnp.where(mask[:, None, None], logits, -jnp.inf)
    if causal:
        logits = jnp.where(jnp.tri(logits.shape[-1], dtype=bool)[None, None], logits, -jnp.inf)
    shares = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    mixed = (shares @ v / shares.sum(axis=-1, keepdims=True)).swapaxes(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


def self_attention(
    weights: Weights,
    x: Float[Array, "batch tokens hidden"],
    design: TransformerConfig,
    mask: Bool[Array, "batch tokens"] | None,
    causal: bool,
) -> Float[Array, "batch tokens hidden"]:
    q, k, v = (dense(weights, f"self_attn.{name}_proj", x) for name in "qkv")
    return dense(weights, "self_attn.out_proj", attend(q, k, v, design, mask, causal))


def pre_norm_layers(
    layers: Weights, x: Float[Array, "batch tokens hidden"], design: TransformerConfig, causal: bool = False
) -> Float[Array, "batch tokens hidden"]:
    """The encoder of CLIP and SigLIP, whose layers normalise their input."""

    def layer(x: Array, weights: Weights) -> tuple[Array, None]:
        x += self_attention(weights, norm(weights, "layer_norm1", x, design), design, None, causal)
        return x + mlp(weights, "mlp", norm(weights, "layer_norm2", x, design), design), None

    return jax.lax.scan(layer, x, layers)[0]


def embed_patches(weights: Weights, pixels: Float[Array, "batch size size 3"]) -> Float[Array, "batch tokens hidden"]:
    kernel = weights["embeddings.patch_embedding.weight"]
    batch = len(pixels)
    patch = kernel.shape[-1]
    across = pixels.shape[1] // patch
    grid = pixels[:, : across * patch, : across * patch].reshape(batch, across, patch, across, patch, 3)
    return project(grid.transpose(0, 1, 3, 5, 2, 4).reshape(batch, across**2, -1), kernel.reshape(len(kernel), -1))
