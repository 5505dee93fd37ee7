"""QVHighlights (Lei et al., 2021), on the SlowFast, CLIP and text features that come with Moment-DETR.

python -m caem_jax.main --config=configs/qvhighlights.py:detr --config.data.features=moment_detr/features

It has met the real annotations, but those features only as made-up arrays in their layout. The values are untuned.
"""

from ml_collections import ConfigDict

from caem_jax import variants

# A value that you change here wins over the variants, and --config.KEY=VALUE wins over all.
# By default, the authors' code sets the objective: it replaces equations 5 to 7, weighs the terms, and adds a boundary
# loss. The variant `printed` has the objective as the paper prints it.
VALUES = {
    "model.clips": 75,  # one for each 2 s clip, on whose edges all moments lie
    "model.hidden": 256,
    "model.layers": 4,
    "model.heads": 8,
    "tca.probability": 0.5,  # φ
    "caf.weight": 0.6,  # λ
    "train.epochs": 50,
    "train.batch_size": 64,
    "train.learning_rate": 4e-4,
    "train.select": "mAP",
    "eval.inclusive": True,  # as in its own scorer
}


def get_config(variant: str = "") -> ConfigDict:
    return variants.benchmark_config("qvhighlights", variant, VALUES)
