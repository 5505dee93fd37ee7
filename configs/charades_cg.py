"""Charades-CG, with the paper's values. Val is carved from train.

python -m caem_jax.main --config=configs/charades_cg.py

The paper's R@1 at IoU 0.5, with I3D features: 62.27 on test_trivial and 54.10 on novel_word.
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("charades_cg", variant)
