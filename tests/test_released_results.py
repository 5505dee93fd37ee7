"""A seed gives the batches and the first losses that b053150 gave, on made-up data.

This file is a program of that release, with its import paths. Run in its checkout, it writes the fixture.
"""

import sys

import jax
import numpy as np
import pytest
from caem_jax.data.pipeline import TrainBatches
from helpers import FIXTURES, mixed_batches

from caem_jax.data import tca
from caem_jax.training import devices
from caem_jax.training.step import Trainer

VARIANTS = ("", "release", "tan2d", "vslnet", "robust")


def batch_arrays(variant):
    batches = mixed_batches(variant)[2]
    leaves = [jax.tree.leaves(batches.batch(step)) for step in (0, 1, 5, 6, 40)]
    return {f"{variant}/{n}": np.concatenate(arrays, axis=None) for n, arrays in enumerate(zip(*leaves, strict=True))}


def first_losses(variant):
    config, sizes, batches = mixed_batches(variant)
    trainer, losses = Trainer(config, sizes, batches.steps_per_epoch, devices.Placement(8)), []
    state, batch = trainer.init(config.seed), devices.put(batches.batch(0), trainer.placement.batch)
    for _ in range(3):
        state, report = trainer.step(state, batch)
        losses.append(float(report["loss"]))
    return losses


@pytest.fixture(scope="module")
def released():
    return np.load(FIXTURES / "released" / "results.npz")


@pytest.mark.parametrize("variant", VARIANTS)
def test_batches(released, variant):
    for name, array in batch_arrays(variant).items():
        np.testing.assert_allclose(array, released[name], rtol=0, atol=1e-5 if name.endswith("/0") else 1e-6)


@pytest.mark.parametrize("variant", [pytest.param(v, marks=[pytest.mark.slow] if v else []) for v in VARIANTS])
def test_first_losses(released, variant):
    np.testing.assert_allclose(first_losses(variant), released[f"{variant}/losses"], rtol=2e-5)


def test_old_paths_give_todays_objects():
    import caem_jax.training.evaluation

    import caem_jax.devices
    import caem_jax.inputs.pipeline

    assert devices is caem_jax.devices and TrainBatches is caem_jax.inputs.pipeline.TrainBatches
    assert caem_jax.training.evaluation is sys.modules["caem_jax.evaluation.evaluator"]
    assert not hasattr(devices, "never_released")


def test_tca_for_one_example():
    assert tca.shift((0.25, 0.5), 0.5) == (
        ((0, 0.25, 0.25, False), (0.5, 1, 0.5, False), (0.25, 0.5, 0.25, False)),
        (0.75, 1),
        1,
    )
    assert tca.prepend((0, 0.5), (0.25, 0.5), 1) == (((0.25, 0.5, 0.5, True), (0, 1, 0.5, False)), (0.5, 0.75), 2)
    assert tca.counterfactual("paper", (0, 0.5), 0.5, None) is None
    assert tca.counterfactual("release", (0, 0.5), 0, None) == tca.shift((0, 0.5), 0.1)


def test_the_loop_of_one_seed(tmp_path):
    from caem_jax.storage.run_folder import RunFolder
    from caem_jax.training.loop import Loop

    config, sizes, batches = mixed_batches("", {"caf.enabled": False, "data.max_words": 12})
    trainer, scores = Trainer(config, sizes, batches.steps_per_epoch, devices.Placement(8)), iter([1.0, 3.0, 2.0])
    best = Loop(config, trainer, batches, lambda _: {"mIoU": next(scores)}, RunFolder(tmp_path)).fit()
    assert (best.step, best.score) == (12, 3)


if __name__ == "__main__":
    arrays = {name: array for variant in VARIANTS for name, array in batch_arrays(variant).items()}
    np.savez_compressed(sys.argv[1], **arrays, **{f"{variant}/losses": first_losses(variant) for variant in VARIANTS})
