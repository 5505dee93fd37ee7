"""Pooling's names for one video at a time."""

import numpy as np

from caem_jax.batch import Sampling
from caem_jax.inputs.segments import token_counts


def token_count(sampling: Sampling, rows: int) -> int:
    return int(token_counts(sampling, np.array([rows]))[0])
