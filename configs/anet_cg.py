"""ActivityNet-CG, with the paper's values. Val is carved from train.

python -m caem_jax.main --config=configs/anet_cg.py

The paper's R@1 at IoU 0.5, with C3D features: 51.99 on test_trivial and 32.52 on novel_word.
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("anet_cg", variant)
