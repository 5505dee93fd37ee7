"""Charades-CG, with the paper's values. Val is carved from train.

python -m caem_jax.main --config=configs/charades_cg.py

The paper's R@1 at IoU 0.5, with I3D features: 62.27 on test_trivial and 54.10 on novel_word.
"""

from ml_collections import ConfigDict

from caem_jax import variants

# The paper's values, which variants and --config.KEY=VALUE then change.
VALUES = {
    "model.clips": 32,
    "model.hidden": 256,
    "model.layers": 4,
    "model.heads": 8,
    "tca.probability": 0.5,  # φ
    "caf.weight": 0.6,  # λ
    "train.epochs": 50,
    "train.batch_size": 64,
    "train.learning_rate": 4e-4,
}


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("charades_cg", variant, VALUES)
