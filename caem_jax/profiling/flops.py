"""Counts the arithmetic of matrix products and convolutions. XLA's own count takes a loop's body once."""

import math
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval


def product_flops(traced: Any) -> float:
    """For the result of `jitted.trace(...)`, less the work that no output needs."""
    jaxpr = traced.jaxpr.jaxpr
    return _count(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * summed
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            total += (
                2 * equation.outvars[0].aval.size * kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            )
        inner = sum(_count(body) for body in core.jaxprs_in_params(params))
        total += inner * (params["length"] if name == "scan" else 1)
    return total
