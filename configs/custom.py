"""Your own data. One annotation file is split by video into train, val and test.

caem --config=custom:small --config.data.annotations=moments.csv --config.data.features=features.hdf5
"""

from ml_collections import ConfigDict

from caem_jax.config import variants


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("custom", variant)
