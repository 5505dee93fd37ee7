"""What is settled before the first step: the learning rate's schedule, and which weights are taken, fresh or frozen."""

import numpy as np
import pytest
from flax import traverse_util
from helpers import tiny_settings, untrained_model

from caem_jax.backbones.build import build_model, param_shapes
from caem_jax.batch import Sizes
from caem_jax.errors import CaemError
from caem_jax.storage.model_folder import save_model
from caem_jax.training.fine_tuning import frozen_mask, initial_weights
from caem_jax.training.step import learning_rate


@pytest.mark.parametrize(
    ("schedule", "warmup_epochs", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1, 1, 1, 1]),
        ("linear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 0]),
        ("cosine", 1, [0.5, 0.75, 1, 0.8536, 0.5, 0.1464, 0]),
        ("linear", 1, [0.5, 0.75, 1, 0.75, 0.5, 0.25, 0]),
        ("constant", 9, [3 / 9, 5 / 9, 7 / 9, 1, 1, 1, 1]),  # The warm-up takes half of the run at most.
    ],
)
def test_the_learning_rate_at_each_step(schedule, warmup_epochs, expected):
    keys = {"schedule": schedule, "warmup_epochs": warmup_epochs, "epochs": 3, "learning_rate": 0.01}
    train = tiny_settings("", {f"train.{name}": value for name, value in keys.items()}).train
    rate = learning_rate(train, steps_per_epoch=2)
    assert [100 * float(rate(step)) for step in range(7)] == pytest.approx(expected, abs=1e-4)


def test_init_except_leaves_what_it_names_afresh_and_takes_the_rest(tmp_path):
    source = untrained_model()
    save_model(source, tmp_path / "model")

    def initial(names, folder=str(tmp_path / "model")):
        return initial_weights(tiny_settings("", {"train.init_from": folder, "train.init_except": names}), source.sizes)

    weights = initial("head")
    head = {name for name in source.weights if name.startswith("head/")}
    assert head and weights.fresh == dict.fromkeys(head, "as train.init_except asks")
    np.testing.assert_equal(weights.taken, {name: source.weights[name] for name in source.weights.keys() - head})
    with pytest.raises(CaemError, match="init_except names 'hed', which no weight is"):
        initial("hed")
    with pytest.raises(CaemError, match=r"init_except goes with train\.init_from"):
        initial("head", folder="")


def test_the_weights_that_a_backbone_fits_are_frozen():
    settings, sizes = tiny_settings("curves", {"loss.presence": 1.0}), Sizes(32, 6, 11)
    model = build_model(settings.model, sizes)
    mask = frozen_mask(settings.train, param_shapes(model, sizes), model.backbone.fitted_weights)
    frozen = {name for name, is_frozen in traverse_util.flatten_dict(mask, sep="/").items() if is_frozen}
    assert frozen == {"head/presence/fitted_map", "head/presence/fitted_row"}
