"""ActivityNet-CD, with the paper's values.

python -m caem_jax.main --config=configs/anet_cd.py

The paper's R@1 at IoU 0.5, with C3D features: 51.55 on test_iid and 28.98 on test_ood.
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("anet_cd", variant)
