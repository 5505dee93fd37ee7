"""TACoS (Regneri et al., 2013), in the splits and with the C3D features of 2D-TAN.

python -m caem_jax.main --config=configs/tacos.py --config.data.annotations=FOLDER

It has met the real annotations, but those features only as made-up arrays in their layout. The values are untuned.
"""

from ml_collections import ConfigDict

from caem_jax import variants

# A value that you change here wins over the variants, and --config.KEY=VALUE wins over all.
# By default, the authors' code sets the objective: it replaces equations 5 to 7, weighs the terms, and adds a boundary
# loss. The variant `printed` has the objective as the paper prints it.
VALUES = {
    "model.clips": 128,  # Its moments are short beside its videos; `caem check` shows what a grid can reach.
    "model.hidden": 256,
    "model.layers": 4,
    "model.heads": 8,
    "tca.probability": 0.5,  # φ
    "caf.weight": 0.6,  # λ
    "train.epochs": 50,
    "train.batch_size": 32,
    "train.learning_rate": 4e-4,
    "eval.ious": "0.1,0.3,0.5,0.7",
}


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("tacos", variant, VALUES)
