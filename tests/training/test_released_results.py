"""A seed gives the batches and the first losses that version 0.1 gave, on made-up data. Resuming depends on it."""

import jax
import numpy as np
import pytest
from helpers import FIXTURES, mixed_batches

from caem_jax import devices
from caem_jax.data.feeds import HostFeed
from caem_jax.training.logs import Tally
from caem_jax.training.step import SeedGroup, Trainer

VARIANTS = ("", "release", "tan2d", "vslnet", "robust")
AS_STORED = {"train.moments": 1}  # Half of the made-up queries have two moments.


def batch_arrays(variant):
    batches = mixed_batches(variant, AS_STORED)[2]
    leaves = [jax.tree.leaves(batches.batch(step)) for step in (0, 1, 5, 6, 40)]
    return {f"{variant}/{n}": np.concatenate(arrays, axis=None) for n, arrays in enumerate(zip(*leaves, strict=True))}


def first_losses(variant):
    """Three steps on the first batch."""
    settings, sizes, batches = mixed_batches(variant, AS_STORED)
    trainer = Trainer(settings, sizes, batches.steps_per_epoch, devices.Placement(8))
    group = SeedGroup(trainer, [batches], log_every=1)
    blank = devices.put(Tally.from_record(trainer.metric_names, {}), trainer.placement.replicated)
    progress = (trainer.init(settings.seed), blank)
    (batch,) = HostFeed([batches], trainer.placement).send(0)
    losses = []
    for _ in range(3):
        progress = group.step(progress, batch, None)
        losses.append(group.fetch(progress[1])[0].means(trainer.metric_names)["loss"])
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
