"""How exactly float32 products are computed. Accelerators round their operands unless told not to."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_FRACTION_BITS = 23
_FORMATS = {7: "bfloat16", 10: "TF32", _FRACTION_BITS: "float32"}
_PROBE_SIZE = 256  # A small product might not go to the matrix unit.


def products_at(precision: str) -> contextlib.AbstractContextManager[None]:
    """For use while tracing. "default" leaves JAX's own setting, such as JAX_DEFAULT_MATMUL_PRECISION, in force."""
    return contextlib.nullcontext() if precision == "default" else jax.default_matmul_precision(precision)


def format_of(kept_bits: int) -> str:
    return _FORMATS.get(kept_bits, f"{kept_bits} fraction bits")


def measure_products(dtype: str, precision: str) -> str:
    """The format to which this process's first device rounds the operands of a product, found by running one."""
    steps = np.resize(1 + 2.0 ** -np.arange(1, _FRACTION_BITS + 1), (_PROBE_SIZE, _PROBE_SIZE)).astype(np.float32)
    operands = (steps.astype(jnp.dtype(dtype)), np.eye(_PROBE_SIZE, dtype=jnp.dtype(dtype)))
    with products_at(precision):
        result = jax.device_get(jax.jit(jnp.matmul)(*jax.device_put(operands, jax.local_devices()[0])))
    return format_of(int(np.sum((result == steps)[0, :_FRACTION_BITS])))


def describe_precision(dtype: str, precision: str) -> dict[str, Any]:
    return {"dtype": dtype, "setting": precision, "products": measure_products(dtype, precision)}
