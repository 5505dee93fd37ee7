"""The original ActivityNet Captions splits: val_1 is val, and val_2 is test.

python -m caem_jax.main --config=configs/anet_captions.py --config.data.annotations=FOLDER
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("anet_captions", variant)
