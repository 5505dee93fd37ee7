"""What the pretrained vision towers share: preprocessing settings, and weights that are read late."""

import abc
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.protocols import FrameEncoder
from caem_jax.encoders.transformer import Weights
from caem_jax.errors import CaemError
from caem_jax.precision import products_at

_BICUBIC = 3  # Pillow's number for it, which preprocessor_config.json uses too.


class VisionTower(FrameEncoder):
    """A pretrained image encoder. Its weights are read when it first encodes.

    Args:
        pretrained: The checkpoint.
        dtype: The type of the matrix products. The default is float32 on a CPU, and bfloat16 on an accelerator.
    """

    def __init__(self, pretrained: Pretrained, dtype: str | None = None) -> None:
        self._pretrained, self._dtype = pretrained, dtype
        self._preprocessing = pretrained.settings("preprocessor_config.json")
        self._resample = self._preprocessing.get("resample", _BICUBIC)

    def encode(self, frames: UInt8[np.ndarray, "b s s 3"]) -> Float[np.ndarray, "b d"]:
        # An accelerator would otherwise round the operands of float32 products.
        with products_at("highest" if self._product_type == jnp.float32 else "default"):
            rows = np.array(self._apply(jax.device_put(frames)))
        if not np.isfinite(rows).all():
            model = self._pretrained.description["model"]
            raise CaemError(f"{model} gives rows that are not finite, so its weights are damaged. Download it again.")
        return rows

    @abc.abstractmethod
    def _apply(self, frames: UInt8[Array, "b s s 3"]) -> Float[Array, "b d"]: ...

    def _read_weights(self) -> Weights:
        return self._pretrained.weights("vision")

    @property
    def _product_type(self) -> np.dtype:
        return jnp.dtype(self._dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))

    @functools.cached_property
    def _weights(self) -> Weights:
        dtype = self._product_type
        weights = self._read_weights()
        # Only the layers' kernels are rounded. They hold nearly all of the work.
        layers = {name: x.astype(dtype, copy=False) if x.ndim == 3 else x for name, x in weights["layers"].items()}
        return jax.device_put(weights | {"layers": layers})
