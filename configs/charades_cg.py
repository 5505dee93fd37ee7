"""Charades-CG. Val is carved from train.

python -m caem_jax.main --config=configs/charades_cg.py

The paper's R@1 at IoU 0.5, with I3D features: 62.27 on test_trivial and 54.10 on novel_word.
"""

from ml_collections import ConfigDict

from caem_jax import variants

# A value that you change here wins over the variants, and --config.KEY=VALUE wins over all.
# By default, the authors' code sets the objective: it replaces equations 5 to 7, weighs the terms, and adds a boundary
# loss. The variant `printed` has the objective as the paper prints it.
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
