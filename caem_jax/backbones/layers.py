"""Layers that the paper's network does not have, and that several of our backbones share."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from caem_jax.paper.layers import Dense, layer_norm, length_mask


def query_gate(words: Float[Array, "batch words hidden"], length: Int[Any, " batch"]) -> Float[Array, "batch 1 hidden"]:
    """A factor for each channel, from the mean word. Attention alone needs much data to learn such a product.

    For use inside a compact method.
    """
    mean = jnp.mean(words, axis=1, where=length_mask(length, words.shape[1])[..., None])
    return Dense(words.shape[2], name="gate")(layer_norm(mean, "gate_norm"))[:, None]


class DepthwiseConvolution(nn.Module):
    """One filter a channel along time, as shifted products that XLA fuses. Zeros pad both ends."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens hidden"]) -> Float[Array, "batch tokens hidden"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.width, x.shape[-1])).astype(x.dtype)
        padded = jnp.pad(x, ((0, 0), (self.width // 2,) * 2, (0, 0)))
        taps = (padded[:, tap : tap + x.shape[1]] * kernel[None, None, tap] for tap in range(self.width))
        return functools.reduce(jnp.add, taps)


class Lstm(nn.Module):
    """A one-way LSTM, with the input's projection taken out of the loop. Padding cannot reach earlier words."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Any, "batch words inputs"]) -> Float[Array, "batch words hidden"]:
        drive = Dense(4 * self.features, name="input")(x)
        shape = (self.features, 4 * self.features)
        recurrent = self.param("recurrent", nn.initializers.lecun_normal(), shape).astype(x.dtype)

        def step(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
            memory, state = carry
            input_gate, forget_gate, output_gate, new = jnp.split(drive + state @ recurrent, 4, axis=-1)
            memory = nn.sigmoid(forget_gate) * memory + nn.sigmoid(input_gate) * jnp.tanh(new)
            state = nn.sigmoid(output_gate) * jnp.tanh(memory)
            return (memory, state), state

        blank = jnp.zeros((x.shape[0], self.features), x.dtype)
        return jax.lax.scan(step, (blank, blank), drive.swapaxes(0, 1))[1].swapaxes(0, 1)
