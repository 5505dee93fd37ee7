"""Made-up data with a position bias, at the small size. It needs no download.

caem --config=demo
"""

from ml_collections import ConfigDict

from caem_jax import variants


def get_config(variant: str = "") -> ConfigDict:
    config = variants.benchmark_config("demo", f"small,{variant}")
    config.name = config.name.replace(":small,", ":").replace(",small", "").replace(":small", "")
    config.train.epochs = 12
    config.train.batch_size = 32
    config.train.learning_rate = 2e-3
    config.model.dropout = 0.1
    return config
