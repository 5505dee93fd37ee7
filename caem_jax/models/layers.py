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
from jaxtyping import Bool, Float, Int, Real

from caem_jax.models.dropout import Dropout

MASKED = -1e9
_KEPT = "dense"


def length_mask(length: Int[Any, " b"], size: int) -> Bool[Array, "b n"]:
    """Marks the places that are not padding.

    Args:
        length: [b], such as `text.length` or `video.length`.
        size: n, the padded length.

    Returns:
        [b, n], true for each example's first `length` places.
    """
    return jnp.arange(size)[None] < length[:, None]


def sinusoids(positions: Real[np.ndarray, " n"], width: int) -> Float[np.ndarray, "1 n width"]:
    """Sines on even channels and cosines on odd ones."""
    channel = np.arange(width)
    angle = positions[:, None] / 10000 ** (2 * (channel // 2) / width)
    return np.where(channel % 2 == 0, np.sin(angle), np.cos(angle)).astype(np.float32)[None]


def take_places(x: Float[Array, "b l h"], places: Int[Any, "b k"]) -> Float[Array, "b k h"]:
    """Rows of `x` at `places`, and zeros at -1."""
    chosen = jax.nn.one_hot(places, x.shape[1], dtype=x.dtype)
    return jnp.einsum("bkl,blh->bkh", chosen, x, precision="highest")


def hide_words(
    words: Float[Array, "b l h"], places: Int[Any, "b k"], stand_in: Float[Array, " h"]
) -> Float[Array, "b l h"]:
    hidden = (jnp.arange(words.shape[1])[None, :, None] == places[:, None, :]).any(axis=-1)
    return jnp.where(hidden[..., None], stand_in.astype(words.dtype)[None, None], words)


@jax.custom_vjp
def project(x: Float[Array, "*n i"], kernel: Float[Array, "i o"]) -> Float[Array, "*n o"]:
    """x @ kernel. JAX's own rule transposes the kernel's gradient, and XLA then takes a slow routine on a CPU."""
    return jnp.tensordot(x, kernel, axes=1)


def _project_back(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (x, kernel), rows = inputs, list(range(gradient.ndim - 1))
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
    def __call__(self, x: Float[Any, "*n i"]) -> Float[Array, "*n o"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # Only in training, since JAX cannot differentiate `project` in forward mode.
        product = project if self.has_rng("dropout") else functools.partial(jnp.tensordot, axes=1)
        y = checkpoint_name(product(x, kernel.astype(x.dtype)), _KEPT)
        return y + jnp.broadcast_to(bias.astype(x.dtype), y.shape)


def layer_norm(x: Float[Array, "*n h"], name: str, epsilon: float = 1e-6) -> Float[Array, "*n h"]:
    """For use inside a compact method."""
    return nn.LayerNorm(epsilon=epsilon, dtype=x.dtype, name=name)(x)


class Mlp(nn.Module):
    """Dense, ReLU, dropout, dense."""

    hidden: int
    features: int
    dropout: float

    @nn.compact
    def __call__(self, x: Float[Array, "*n i"]) -> Float[Array, "*n o"]:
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
        self, streams: Sequence[Sequence[Float[Array, "b _ h"]]], key_mask: Bool[Array, "b k"]
    ) -> Float[Array, "b q h"]:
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


class DepthwiseConvolution(nn.Module):
    """One filter a channel along time, as shifted products that XLA fuses. Zeros pad both ends."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "b t h"]) -> Float[Array, "b t h"]:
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
    def __call__(self, x: Float[Any, "b l i"]) -> Float[Array, "b l h"]:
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
