"""Whisper's network (Radford et al., 2023): from 30 seconds of sound, and the tokens so far, to the next token."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.transformer import (
    Design,
    Products,
    Weights,
    attend_by_heads,
    by_heads,
    dense,
    mlp,
    norm,
    pre_norm_layers,
    project,
)

SAMPLE_RATE = 16_000
WINDOW = 30 * SAMPLE_RATE
_FRAME = 400
_HOP = 160
# From the names in Whisper's checkpoints to those of the shared layers.
_RENAMINGS = {"self_attn_layer_norm": "layer_norm1", "final_layer_norm": "layer_norm2", r"\.fc": ".mlp.fc"}

Memory = list[tuple[Array, Array]]  # each layer's keys and values, as [1, heads, places, head width]
NextLogits = Callable[[int, int], Float[np.ndarray, " vocabulary"]]


@functools.cache
def _mel_filters(bands: int) -> Float[np.ndarray, "bands frequencies"]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, its mel 15, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bands + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, np.exp(step * (mels - 15)))
    frequencies = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.stack([np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles])


def log_mel(samples: Float[np.ndarray, " samples"], bands: int) -> Float[np.ndarray, "frames bands"]:
    """The spectrogram of one window, which silence fills up. It spans 80 dB down from its loudest point."""
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), _FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[:WINDOW:_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ _mel_filters(bands).T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def _convolve(
    weights: Weights, name: str, x: Float[Array, "1 frames inputs"], stride: int
) -> Float[Array, "1 places outputs"]:
    kernel = weights[f"{name}.weight"]
    convolved = jax.lax.conv_general_dilated(x, kernel, [stride], [(1, 1)], dimension_numbers=("NWC", "OIW", "NWC"))
    return jax.nn.gelu(convolved + weights[f"{name}.bias"][None, None], approximate=False)


@functools.partial(jax.jit, static_argnames="design")
def _listen(
    encoder: Weights, decoder: Weights, spectrogram: Float[Array, "frames bands"], design: Design
) -> tuple[Memory, Memory]:
    """What the decoder's layers attend to of the sound, and their empty memory of the text."""
    x = _convolve(encoder, "conv2", _convolve(encoder, "conv1", spectrogram[None], 1), 2)
    x = pre_norm_layers(encoder["layers"], x + encoder["embed_positions.weight"][None], design)
    x = norm(encoder, "layer_norm", x, design)
    heard = [_keys_and_values(layer, "encoder_attn", x, design) for layer in decoder["layers"]]
    empty = by_heads(jnp.zeros_like(decoder["embed_positions.weight"])[None], design)
    return heard, [(empty, empty)] * len(heard)


def _keys_and_values(layer: Weights, name: str, x: Array, design: Design) -> tuple[Array, Array]:
    keys, values = (by_heads(dense(layer, f"{name}.{part}_proj", x), design) for part in "kv")
    return keys, values


def _recall(
    layer: Weights, name: str, x: Array, memory: tuple[Array, Array], design: Design, mask: Array | None = None
) -> Array:
    query = by_heads(dense(layer, f"{name}.q_proj", x), design)
    return dense(layer, f"{name}.out_proj", attend_by_heads(query, *memory, mask))


@functools.partial(jax.jit, static_argnames="design", donate_argnames="written")
def _step(
    decoder: Weights, heard: Memory, written: Memory, token: Array, place: Array, design: Design
) -> tuple[Float[Array, " vocabulary"], Memory]:
    positions = decoder["embed_positions.weight"]
    so_far = jnp.arange(len(positions))[None] <= place
    x = (decoder["embed_tokens.weight"][token] + positions[place])[None, None]
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=place, axis=2)
    updated = []
    # Not a scan, which would copy each layer's weights for every token.
    for layer, sound, before in zip(decoder["layers"], heard, written, strict=True):
        normal = norm(layer, "layer_norm1", x, design)
        new = _keys_and_values(layer, "self_attn", normal, design)
        updated.append(jax.tree.map(write, before, new))
        x += _recall(layer, "self_attn", normal, updated[-1], design, so_far)
        x += _recall(layer, "encoder_attn", norm(layer, "encoder_attn_layer_norm", x, design), sound, design)
        x += mlp(layer, "mlp", norm(layer, "layer_norm2", x, design), design)
    return project(norm(decoder, "layer_norm", x, design), decoder["embed_tokens.weight"])[0, 0], updated


class Whisper:
    """Its weights are read when it first listens. `dtype` is the encoder's: one token gains nothing from bfloat16."""

    def __init__(self, pretrained: Pretrained, dtype: str | None) -> None:
        self._pretrained = pretrained
        self._products = Products(dtype)
        self._design = Design(pretrained.config.get("encoder_attention_heads", 6), epsilon=1e-5, activation="gelu")
        self._bands = pretrained.config.get("num_mel_bins", 80)
        self.length = pretrained.config.get("max_target_positions", 448)

    def listen(self, samples: Float[np.ndarray, " samples"]) -> NextLogits:
        """A function that puts a token at a place, and gives the logits of the next. Later places are forgotten."""
        encoder, decoder = self._weights
        with self._products.precision():
            heard, written = _listen(encoder, decoder, log_mel(samples, self._bands), self._design)

        def next_logits(token: int, place: int) -> Float[np.ndarray, " vocabulary"]:
            nonlocal written
            with self._products.precision():
                logits, written = _step(decoder, heard, written, np.int32(token), np.int32(place), self._design)
            return np.array(logits)

        return next_logits

    @functools.cached_property
    def _weights(self) -> tuple[Weights, Weights]:
        encoder = self._products.with_kernels(self._read("model.encoder."))
        decoder = self._read("model.decoder.")
        stacked = decoder["layers"]
        depth = len(stacked["layer_norm1.weight"])
        decoder["layers"] = [{name: stack[number] for name, stack in stacked.items()} for number in range(depth)]
        return jax.device_put((encoder, decoder))

    def _read(self, prefix: str) -> Weights:
        def rename(name: str) -> str | None:
            for pattern, replacement in _RENAMINGS.items():
                name = re.sub(pattern, replacement, name)
            return name.removeprefix(prefix) if name.startswith(prefix) else None

        weights = self._pretrained.read(rename, "layers.")
        layers = weights["layers"]
        for name in [name for name in layers if name.endswith("q_proj.bias")]:  # Whisper's keys have no bias.
            layers[name.replace("q_proj", "k_proj")] = np.zeros_like(layers[name])
        return weights
