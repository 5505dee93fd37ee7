"""The layers that the towers share, as pure functions of weights under their published names."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from caem_jax.errors import CaemError

Weights = dict[str, Any]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
}


class Design(NamedTuple):
    """What the weights' shapes do not tell of a tower."""

    heads: int
    epsilon: float
    activation: str

    def updated(self, config: dict[str, Any]) -> "Design":
        """With the values of a config.json, which leaves out those that are its family's default."""
        activation = config.get("hidden_act", self.activation)
        if activation not in _ACTIVATIONS:
            raise CaemError(f"The encoder uses the activation {activation}. Give one with {', '.join(_ACTIVATIONS)}.")
        return Design(
            config.get("num_attention_heads", self.heads), config.get("layer_norm_eps", self.epsilon), activation
        )


def dense(weights: Weights, name: str, x: Float[Array, "batch tokens inputs"]) -> Float[Array, "batch tokens outputs"]:
    return project(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"][None, None]


def project(x: Float[Array, "batch tokens inputs"], kernel: Any) -> Float[Array, "batch tokens outputs"]:
    """The product runs in the kernel's type. Its sum, like everything between products, stays float32."""
    if kernel.dtype != jnp.bfloat16:
        return jnp.einsum("bni,oi->bno", x, kernel)
    flat = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    return jnp.matmul(flat, kernel, preferred_element_type=jnp.float32).reshape(*x.shape[:2], -1)


def as_rounded_kernels(
    kernels: Float[np.ndarray, "layers outputs inputs"],
) -> Float[np.ndarray, "layers inputs outputs"]:
    """In bfloat16, and turned: on a CPU, XLA has a fast product only for two plain matrices."""
    return np.ascontiguousarray(kernels.astype(jnp.bfloat16).swapaxes(1, 2))


def norm(
    weights: Weights, name: str, x: Float[Array, "batch tokens hidden"], design: Design
) -> Float[Array, "batch tokens hidden"]:
    standard = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=design.epsilon)
    return standard * weights[f"{name}.weight"][None, None] + weights[f"{name}.bias"][None, None]


def mlp(
    weights: Weights, name: str, x: Float[Array, "batch tokens hidden"], design: Design
) -> Float[Array, "batch tokens hidden"]:
    return dense(weights, f"{name}.fc2", _ACTIVATIONS[design.activation](dense(weights, f"{name}.fc1", x)))


def attend(q: Array, k: Array, v: Array, design: Design, mask: Array | None = None, causal: bool = False) -> Array:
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
    design: Design,
    mask: Bool[Array, "batch tokens"] | None,
    causal: bool,
) -> Float[Array, "batch tokens hidden"]:
    q, k, v = (dense(weights, f"self_attn.{name}_proj", x) for name in "qkv")
    return dense(weights, "self_attn.out_proj", attend(q, k, v, design, mask, causal))


def pre_norm_layers(
    layers: Weights, x: Float[Array, "batch tokens hidden"], design: Design, causal: bool = False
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
