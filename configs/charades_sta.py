"""The original Charades-STA splits, with the paper's values. Val is carved from train.

python -m caem_jax.main --config=configs/charades_sta.py --config.data.annotations=FOLDER
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("charades_sta", variant)
