"""On made-up data whose training moments all come early, and whose test_ood moments never do."""

import pytest
from helpers import tiny_config

import caem_jax

QUICK = {
    "demo.videos": 640,
    "demo.bias": 1.0,
    "caf.enabled": False,
    "model.hidden": 32,
    "model.layers": 2,
    "model.feed_forward": 64,
    "model.head_hidden": 32,
    "model.clips": 16,
    "train.batch_size": 32,
    "train.epochs": 20,
    "train.learning_rate": 4e-3,
    "train.log_every": 100,
}


@pytest.mark.parametrize(("chance", "least", "most"), [(0.8, 80, 100), (0.0, 0, 20)], ids=["with", "without"])
@pytest.mark.slow
def test_only_tca_finds_late_moments(tmp_path, chance, least, most):
    splits = caem_jax.train(tiny_config("", QUICK | {"tca.probability": chance}), tmp_path).scores
    assert splits["test_iid"]["R@1,IoU=0.5"] >= 80
    assert least <= splits["test_ood"]["R@1,IoU=0.5"] <= most


@pytest.mark.slow
def test_the_robust_recipe_finds_late_moments_with_both_branches(tmp_path):
    config = tiny_config("robust", QUICK | {"caf.enabled": True, "train.epochs": 10})
    splits = caem_jax.train(config, tmp_path).scores
    assert splits["test_ood"]["R@1,IoU=0.5"] >= 80
