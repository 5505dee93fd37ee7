"""Building blocks that several backbones share."""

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


def extents(shape: tuple[int, ...], parts: tuple[int, ...] = ()) -> tuple[int, ...]:
    """A shape, with the lengths of the parts that its last axis joins in place of their sum."""
    return (*shape[:-1], *(parts or shape[-1:]))


def _flat_index(shape: tuple[int, ...], parts: tuple[int, ...], unpadded: Any) -> UInt32[Array, "..."]:
    """Each element's place in an array of the extents `unpadded`. That of an element beyond them does not matter."""
    padded = extents(shape, parts)
    last = len(shape) - 1
    index = place = jax.lax.broadcasted_iota(jnp.uint32, shape, last)
    if unpadded is None:
        unpadded = np.array(padded, np.uint32)
    else:
        for part in range(last, len(padded) - 1):
            index -= jnp.where(place >= sum(padded[last : part + 1]), padded[part] - unpadded[part], 0)
    stride = jnp.sum(unpadded[last:])
    for axis in reversed(range(last)):
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        stride *= unpadded[axis]
    return index


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # traced once a shape
def keep_mask(
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    rate: float,
    parts: tuple[int, ...] = (),
    unpadded: UInt32[Array, " places"] | None = None,
) -> Bool[Array, "..."]:
    """True with chance 1 - rate. It hashes each element's global index, so sharding cannot change it.

    Given `unpadded`, the `extents` of a smaller array, the elements that both have get that array's bits.
    """
    index = _flat_index(shape, parts, unpadded) if shape else jnp.zeros((), jnp.uint32)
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
        self, x: Float[Any, "*shape"], parts: tuple[int, ...] = (), unpadded: UInt32[Array, " embedding"] | None = None
    ) -> Float[Any, "*shape"]:
        """Give `parts` if the last axis joins several sequences, each with its own padding."""
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate, parts, unpadded)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


MASKED = -1e9
_KEPT = "dense"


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


@jax.custom_vjp
def project(x: Float[Array, "*shape inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "*shape outputs"]:
    """x @ kernel. JAX's own rule transposes the kernel's gradient, and XLA then takes a slow routine on a CPU."""
    return jnp.tensordot(x, kernel, axes=1)


def _project_back(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (x, kernel) = inputs
    rows = list(range(gradient.ndim - 1))
    # The first factor is transposed in memory, so it should be the narrower one.
    if kernel.shape[0] <= kernel.shape[1]:
        for_kernel = jnp.tensordot(x, gradient, axes=(rows, rows))
    else:
        for_kernel = jax.lax.optimization_barrier(jnp.tensordot(gradient, x, axes=(rows, rows))).T
    return jnp.tensordot(gradient, kernel, axes=(-1, 1)), for_kernel


project.defvjp(lambda x, kernel: (jnp.tensordot(x, kernel, axes=1), (x, kernel)), _project_back)


class Dense(nn.Module):
    """A dense layer with float32 weights that computes in the input's type."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Float[Any, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # Only in training, since JAX cannot differentiate `project` in forward mode.
        product = project if self.has_rng("dropout") else functools.partial(jnp.tensordot, axes=1)
        y = checkpoint_name(product(x, kernel.astype(x.dtype)), _KEPT)
        return y + jnp.broadcast_to(bias.astype(x.dtype), y.shape)


def layer_norm(x: Float[Array, "*shape hidden"], name: str, epsilon: float = 1e-6) -> Float[Array, "*shape hidden"]:
    """For use inside a compact method."""
    return nn.LayerNorm(epsilon=epsilon, dtype=x.dtype, name=name)(x)


def query_gate(words: Float[Array, "batch words hidden"], length: Int[Any, " batch"]) -> Float[Array, "batch 1 hidden"]:
    """A factor for each channel, from the mean word. Attention alone needs much data to learn such a product.

    For use inside a compact method.
    """
    mean = jnp.mean(words, axis=1, where=length_mask(length, words.shape[1])[..., None])
    return Dense(words.shape[2], name="gate")(layer_norm(mean, "gate_norm"))[:, None]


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


class DepthwiseConvolution(nn.Module):
    """One filter a channel along time, as shifted products that XLA fuses. Zeros pad both ends."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens hidden"]) -> Float[Array, "batch tokens hidden"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.width, x.shape[-1])).astype(x.dtype)
        padded = jnp.pad(x, ((0, 0), (self.width // 2,) * 2, (0, 0)))
        taps = (padded[:, tap : tap + x.shape[1]] * kernel[None, None, tap] for tap in range(self.width))
        return functools.reduce(jnp.add, taps)


def stacked(layer: type[nn.Module], count: int, **methods: Any) -> Any:
    """`count` layers with stacked weights, compiled once. Each maps (carry, *shared) to (carry, None).

    Only the products of `Dense` are kept for the gradient. Redoing the rest is cheaper than storing it.
    """
    return nn.scan(
        nn.remat(layer, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_KEPT), **methods),
        variable_axes={"params": 0, "intermediates": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast,
        length=count,
        unroll=count if count <= 2 else 1,
        **methods,
    )


class Lstm(nn.Module):
    """A one-way LSTM, with the input's product taken out of the loop. Padding cannot reach earlier words."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Any, "batch words inputs"]) -> Float[Array, "batch words hidden"]:
        drive = Dense(4 * self.features, name="input")(x)
        shape = (self.features, 4 * self.features)
        recurrent = self.param("recurrent", nn.initializers.lecun_normal(), shape).astype(x.dtype)

        def step(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
            memory, state = carry
            admit, keep, emit, new = jnp.split(drive + state @ recurrent, 4, axis=-1)
            memory = nn.sigmoid(keep) * memory + nn.sigmoid(admit) * jnp.tanh(new)
            state = nn.sigmoid(emit) * jnp.tanh(memory)
            return (memory, state), state

        blank = jnp.zeros((x.shape[0], self.features), x.dtype)
        return jax.lax.scan(step, (blank, blank), drive.swapaxes(0, 1))[1].swapaxes(0, 1)
