"""The layers of which the network is built. Weights are float32, and each layer computes in its input's type."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Real, UInt32

MASKED = -1e9
_KEPT = "dense"
tuned_for = jax.make_user_context(default_value=None)  # A platform's name, where that is not JAX's own.


def platform() -> str:
    """Chooses among three forms of the same arithmetic: "cpu", "gpu" and "tpu". Each runs anywhere."""
    name = tuned_for.value or jax.default_backend()
    return name if name in ("cpu", "tpu") else "gpu"


@functools.partial(jax.jit, static_argnums=0)
def flat_index(shape: tuple[int, ...], within: Any) -> UInt32[Array, "..."]:
    """Each element's place in an array whose shape is `within`."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        index = index * jnp.uint32(within[axis]) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


@functools.partial(jax.jit, static_argnums=2)  # traced once a shape
def keep_mask(key: PRNGKeyArray, index: UInt32[Array, "*shape"], rate: float) -> Bool[Array, "*shape"]:
    """True with chance 1 - rate. It hashes each element's global index, so sharding cannot change it."""
    seed = jax.random.key_data(key)
    # The key's words enter in different rounds, so two keys never give shifted copies of one mask.
    bits = (index ^ seed[0]) * jnp.uint32(0x9E3779B1)
    bits = ((bits ^ (bits >> 16)) + seed[-1]) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))


class Dropout(nn.Module):
    """Dropout that is active in training only. Call it on an array of any shape.

    Its bits do not depend on the devices or on the seeds that train beside it, so use it in place of Flax's.

    Attributes:
        rate: The chance that a value is dropped.
    """

    rate: float

    @nn.compact
    def __call__(
        self, x: Float[Any, "*shape"], parts: tuple[int, ...] = (), index: UInt32[Array, "*shape"] | None = None
    ) -> Float[Any, "*shape"]:
        """Give `parts` if the last axis joins several sequences, each with its own padding."""
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        index = flat_index(x.shape, x.shape) if index is None else index
        return jnp.where(keep_mask(self.make_rng("dropout"), index, self.rate), x * (1 / (1 - self.rate)), 0)


def inverse_norm(x: Float[Array, "*shape embedding"]) -> Float[Array, "*shape"]:
    """1 / length, with a finite value and gradient at zero."""
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1), 1e-12))


def unit_length(x: Float[Array, "*shape embedding"]) -> Float[Array, "*shape embedding"]:
    return x * inverse_norm(x)[..., None]


def length_mask(length: Int[Any, " batch"], size: int) -> Bool[Array, "batch places"]:
    """Marks the places that are not padding.

    Args:
        length: [batch], such as `text.length` or `video.length`.
        size: n, the padded length.

    Returns:
        [batch, size], true for each example's first `length` places.

    Example:
        is_word = caem_jax.length_mask(text.length, text.vectors.shape[1])
    """
    return jnp.arange(size)[None] < length[:, None]


def sinusoids(positions: Real[np.ndarray, " places"], width: int) -> Float[np.ndarray, "1 places width"]:
    """Sines on even channels and cosines on odd ones."""
    channel = np.arange(width)
    angle = positions[:, None] / 10000 ** (2 * (channel // 2) / width)
    return np.where(channel % 2 == 0, np.sin(angle), np.cos(angle)).astype(np.float32)[None]


def take_places(
    x: Float[Array, "batch words hidden"], places: Int[Any, "batch taken"]
) -> Float[Array, "batch taken hidden"]:
    """Rows of `x` at `places`, and zeros at -1."""
    chosen = jax.nn.one_hot(places, x.shape[1], dtype=x.dtype)
    return jnp.einsum("bkl,blh->bkh", chosen, x, precision="highest")


def hide_words(
    words: Float[Array, "batch words hidden"], places: Int[Any, "batch taken"], stand_in: Float[Array, " hidden"]
) -> Float[Array, "batch words hidden"]:
    hidden = (jnp.arange(words.shape[1])[None, :, None] == places[:, None, :]).any(axis=-1)
    return jnp.where(hidden[..., None], stand_in.astype(words.dtype)[None, None], words)


def project(x: Float[Array, "*shape inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "*shape outputs"]:
    """x @ kernel. JAX's own rule transposes the gradient, which is a slow routine on a CPU and a copy on a GPU."""
    # A CPU transposes the first factor in memory, so that should be the narrower one.
    is_swapped = platform() == "cpu" and kernel.shape[0] > kernel.shape[1]

    def back(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        x, kernel = inputs
        rows = list(range(gradient.ndim - 1))
        if is_swapped:
            for_kernel = jax.lax.optimization_barrier(jnp.tensordot(gradient, x, axes=(rows, rows))).T
        else:
            for_kernel = jnp.tensordot(x, gradient, axes=(rows, rows))
        return jnp.tensordot(gradient, kernel, axes=(-1, 1)), for_kernel

    multiply = jax.custom_vjp(_multiply)
    multiply.defvjp(lambda x, kernel: (_multiply(x, kernel), (x, kernel)), back)
    return multiply(x, kernel)


def _multiply(x: Array, kernel: Array) -> Array:
    return jnp.tensordot(x, kernel, axes=1)


class Dense(nn.Module):
    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Float[Any, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # Only in training, since JAX cannot differentiate `project` in forward mode.
        product = project if self.has_rng("dropout") else _multiply
        y = checkpoint_name(product(x, kernel.astype(x.dtype)), _KEPT)
        return y + jnp.broadcast_to(bias.astype(x.dtype), y.shape)


def layer_norm(x: Float[Array, "*shape hidden"], name: str, epsilon: float = 1e-6) -> Float[Array, "*shape hidden"]:
    """For use inside a compact method."""
    return nn.LayerNorm(epsilon=epsilon, dtype=x.dtype, name=name)(x)


class Mlp(nn.Module):
    """Dense, ReLU, dropout, dense."""

    hidden: int
    features: int
    dropout: float

    @nn.compact
    def __call__(self, x: Float[Array, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        x = Dropout(self.dropout)(nn.relu(Dense(self.hidden, name="hidden")(x)))
        return Dense(self.features, name="output")(x)


class Attention(nn.Module):
    """Multi-head attention over one or several streams, with one softmax across them.

    Each stream is (queries, keys, values). It has no weights, and records its attention for analysis.
    """

    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self, streams: Sequence[Sequence[Float[Array, "batch _ hidden"]]], key_mask: Bool[Array, "batch taken"]
    ) -> Float[Array, "batch queries hidden"]:
        # Heads first, so that every transpose moves whole runs of channels.
        split = [[x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for x in stream] for stream in streams]
        logits = jnp.concatenate([jnp.einsum("bnqd,bnkd->bnqk", q, k) for q, k, _ in split], axis=-1)
        values = jnp.concatenate([v for _, _, v in split], axis=2)
        logits = logits.astype(jnp.float32) * values.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(key_mask[:, None, None], logits, MASKED))
        self.sow("intermediates", "weights", weights)
        weights = Dropout(self.dropout)(weights, tuple(k.shape[2] for _, k, _ in split))
        mixed = (weights.astype(values.dtype) @ values).swapaxes(1, 2)
        return mixed.reshape(*mixed.shape[:2], -1)


class TransformerLayer(nn.Module):
    """Self-attention and a feed-forward network, each after its norm."""

    heads: int
    feed_forward: int
    dropout: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch places hidden"], mask: Bool[Array, "batch places"]
    ) -> tuple[Float[Array, "batch places hidden"], None]:
        hidden = x.shape[-1]
        qkv = Dense(3 * hidden, name="qkv")(layer_norm(x, "attention_norm"))
        mixed = Attention(self.heads, self.dropout, name="attention")([jnp.split(qkv, 3, axis=-1)], mask)
        x += Dropout(self.dropout)(Dense(hidden, name="attention_output")(mixed))
        wide = nn.gelu(Dense(self.feed_forward, name="expand")(layer_norm(x, "feed_forward_norm")))
        return x + Dropout(self.dropout)(Dense(hidden, name="contract")(wide)), None


def stacked(layer: type[nn.Module], count: int, **methods: Any) -> Any:
    """`count` layers with stacked weights. Each maps (carry, *shared) to (carry, None).

    A CPU loops over them and keeps only the results of `Dense` for the gradient, since redoing the rest is cheaper
    there than storing it. An accelerator's time goes to kernels and to memory, so it gets no loop and redoes nothing.
    """
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    return nn.scan(
        nn.remat(layer, prevent_cse=False, policy=policy, **methods) if platform() == "cpu" else layer,
        variable_axes={"params": 0, "intermediates": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast,
        length=count,
        unroll=1 if count > 2 and platform() == "cpu" else count,
        **methods,
    )
