"""The checker that jaxtyping calls under pytest. It holds arrays to their shapes and kinds of number."""

import functools
import inspect
import operator
import types
import typing

import jax
import numpy as np
from beartype import BeartypeConf, beartype

# As for a type checker, an int may stand where a float is asked for.
_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def _with_numpy(hint):
    """JAX takes a NumPy array wherever it takes one of its own."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is jax.Array:
        return jax.Array | np.ndarray
    if getattr(hint, "array_type", None) is jax.Array:
        return hint.dtype[typing.Any, hint.dim_str]
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_with_numpy, parts))
    return origin[tuple(map(_with_numpy, parts))] if origin in (tuple, list, dict) else hint


_checks = {}


def checker(function):
    """jaxtyping gives it an empty function of the signature to check, anew whenever a nested function is defined."""
    key = (function.__module__, function.__qualname__, str(inspect.signature(function)))
    if key not in _checks:
        function.__annotations__ = {name: _with_numpy(hint) for name, hint in function.__annotations__.items()}
        _checks[key] = _check(function)
    return _checks[key]
