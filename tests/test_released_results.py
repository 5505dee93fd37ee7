"""A seed gives the batches and the first losses that b053150 gave, on made-up data.

This file is a program of that release, with its import paths. Run in its checkout, it writes the fixture.
"""

import sys

import jax
import numpy as np
import pytest
from caem_jax.data.pipeline import TrainBatches
from helpers import FIXTURES, tiny_config

from caem_jax.data import pooling, tca
from caem_jax.data.annotations import Query
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.storage.model_folder import Sizes
from caem_jax.training import devices
from caem_jax.training.data import batch_settings, video_store
from caem_jax.training.step import Trainer

VARIANTS = ("", "release", "tan2d", "vslnet", "robust")
SIZES = Sizes(feature_width=3, word_width=4, word_classes=20)


def made_up(variant):
    """Videos of 1 to 2,000 rows, long and short events, several windows, and queries of two padded lengths."""
    random = np.random.RandomState(0)  # Its stream is frozen.
    sums = {f"v{n}": pooling.running_sums(random.randn(n, 3), False) for n in (1, 5, 48, 63, 300, 2000)}
    vocabulary = Vocabulary([f"w{n}" for n in range(30)], random.randn(30, 4).astype(np.float32))
    queries = []
    for index in range(48):
        windows = tuple(tuple(np.sort(30 * random.rand(2) ** 2).tolist()) for _ in range(1 + index % 2))
        sentence = " ".join(random.choice(vocabulary.words, random.randint(1, 12 if index % 3 else 17)))
        queries.append(Query(index, list(sums)[index % 6], sentence, 30.0, windows))
    config = tiny_config(variant, {"seed": 3, "tca.probability": 0.8, "train.rarity": 0.5, "model.dropout": 0.2})
    sentences = Sentences([query.sentence for query in queries], vocabulary, 32)
    store = video_store(config, SIZES, sums.__getitem__, 6)
    return config, TrainBatches(queries, sentences, store, batch_settings(config, SIZES))


def batch_arrays(variant):
    batches = made_up(variant)[1]
    leaves = [jax.tree.leaves(batches.batch(step)) for step in (0, 1, 5, 6, 40)]
    return {f"{variant}/{n}": np.concatenate(arrays, axis=None) for n, arrays in enumerate(zip(*leaves, strict=True))}


def first_losses(variant):
    config, batches = made_up(variant)
    trainer, losses = Trainer(config, SIZES, batches.steps_per_epoch, devices.Placement(8)), []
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


if __name__ == "__main__":
    arrays = {name: array for variant in VARIANTS for name, array in batch_arrays(variant).items()}
    np.savez_compressed(sys.argv[1], **arrays, **{f"{variant}/losses": first_losses(variant) for variant in VARIANTS})
