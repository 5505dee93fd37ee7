"""Charades-CD, with the paper's values.

python -m caem_jax.main --config=configs/charades_cd.py

The paper's R@1 at IoU 0.5, with I3D features: 68.53 on test_iid and 54.42 on test_ood.
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("charades_cd", variant)
