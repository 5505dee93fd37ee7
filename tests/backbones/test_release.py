"""Parity with recorded outputs of the authors' PyTorch network, and its state dict in and out."""

import dataclasses
import functools
import os
import pathlib

import jax
import numpy as np
import pytest
from helpers import read_json, untrained_model

from caem_jax.backbones.release import Release
from caem_jax.batch import Batch, Labels, Sampling, Text, Video
from caem_jax.data.pooling import pool, running_sums
from caem_jax.main import main
from caem_jax.paper import losses
from caem_jax.paper.caf import fuse
from caem_jax.paper.nms import suppress
from caem_jax.storage.exports import export_torch
from caem_jax.storage.model_folder import read_saved_model, restore_model

torch = pytest.importorskip("torch", reason="needs the torch extra")
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def recorded():
    folder = pathlib.Path(os.environ.get("CAEM_TEST_DATA", "/absent")).parent / "release"
    if not (folder / "cases.npz").exists():
        pytest.skip("no folder 'release' of recorded outputs lies beside CAEM_TEST_DATA")
    return folder


@pytest.fixture(scope="module")
def cases(recorded):
    return np.load(recorded / "cases.npz")


def import_flags(checkpoint, folder, heads, width):
    (folder / "vectors.txt").write_text("door" + " 0.5" * width + "\n")
    sources = [f"--checkpoint={checkpoint}", f"--config.data.word_vectors={folder / 'vectors.txt'}"]
    return [
        "import",
        "--config=charades_cd:release",
        f"--config.model.heads={heads}",
        "--config.model.precision=highest",
        f"--output={folder / 'model'}",
        *sources,
    ]


@pytest.fixture(scope="module")
def imported(recorded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    assert main(import_flags(recorded / "weights.pkl", folder, read_json(recorded / "sizes.json")["heads"], 300)) == 0
    return folder / "model"


def test_tokens_and_boundary_targets(cases):
    for index in range(4):
        close(pool(running_sums(cases[f"features_{index}"], False), Sampling("release", 33))[0], cases["tokens"][index])
    close(losses.boundary_targets(cases["moments"], 33), cases["boundary_targets"])


def test_inference(cases, imported):
    model, params = restore_model(read_saved_model(imported))
    inputs = (
        Video(cases["tokens"], np.full(4, 33)),
        Text(cases["word_vectors"], cases["word_counts"], np.zeros(4, int), np.full((4, 1), -1)),
    )
    outputs, valid = jax.jit(model.apply)({"params": params}, *inputs), cases["cell_is_valid"]
    np.testing.assert_array_equal(model.backbone.cells, np.argwhere(valid))
    for branch, name in enumerate(("factual", "counterfactual")):
        close(outputs.offsets[branch], cases[f"{name}_offsets"][:, valid])
        close(outputs.logits[branch], cases[f"{name}_logits"][:, valid])
    spans, scores = map(np.asarray, fuse(jax.vmap(model.backbone.propose)(outputs), 1.0, "factual"))
    close(2 * scores, cases["scores"][:, valid])
    close(suppress(spans, scores, 0.51, 5)[..., :2] * cases["durations"][:, None, None], cases["top5_seconds"])


class EveryCell(Release):
    """The recorded offset loss covers cells that are not candidates."""

    @property
    def cells(self):
        return np.argwhere(np.ones((33, 33)))


def test_loss_terms(cases, imported):
    model, params = restore_model(read_saved_model(imported))
    is_masked, ids = cases["train_word_is_masked"], np.arange(4)
    batch = Batch(
        Video(np.stack([cases["tokens"], cases["counterfactual_tokens"]]), np.full((2, 4), 33)),
        Text(cases["train_word_vectors"], np.full(4, 6), ids, np.where(is_masked, np.arange(6), -1)),
        Labels(
            np.stack([cases["moments"], cases["counterfactual_moments"]]) / 32,
            np.ones((2, 4)),
            ids,
            ids,
            np.where(is_masked, cases["train_word_ids"], -1),
        ),
    )
    everywhere = model.copy(backbone=EveryCell(**dataclasses.asdict(model.backbone)))
    for network, names in ((model, ("boundary", "score", "word")), (everywhere, ("offset",))):
        terms = jax.jit(functools.partial(network.apply, further=[], method="loss_terms"))({"params": params}, batch)
        for name in names:
            close(terms[name], cases[f"loss_{name}"], err_msg=name)


def test_the_round_trip_is_exact(caem, recorded, imported, tmp_path):
    caem("export", f"--model={imported}", "--format=torch", f"--output={tmp_path / 'again.pkl'}")
    original, again = (
        torch.load(path, weights_only=True) for path in (recorded / "weights.pkl", tmp_path / "again.pkl")
    )
    assert original.keys() == again.keys()
    assert all(torch.equal(original[name], again[name]) for name in original)


@pytest.fixture(scope="module")
def ours():
    return untrained_model("release", {"model.clips": 32, "model.hidden": 32})  # as wide as its features


@pytest.fixture
def state(ours, tmp_path):
    export_torch(ours, tmp_path / "ours.pkl")
    return torch.load(tmp_path / "ours.pkl", weights_only=True)


def test_our_model_survives_their_layout_with_a_module_prefix(caem, ours, state, tmp_path):
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, tmp_path / "w.pkl")
    caem(*import_flags(tmp_path / "w.pkl", tmp_path, 2, 6))
    jax.tree.map(np.testing.assert_array_equal, read_saved_model(tmp_path / "model").weights, ours.weights)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("final_mlp_s.3.bias", None),
        ("vlbert.word_mapping.bias", None),
        ("surplus.weight", (2,)),
        ("final_mlp_3.0.bias", (5,)),
        ("vlbert.word_mapping.bias", (7,)),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(caem, state, tmp_path, name, shape):
    state.pop(f"bert_layer.{name}", None)
    torch.save(state | ({f"bert_layer.{name}": torch.zeros(shape)} if shape else {}), tmp_path / "w.pkl")
    assert name in caem(*import_flags(tmp_path / "w.pkl", tmp_path, 2, 6), status=2).err
    assert not (tmp_path / "model").exists()


def test_a_pickled_object_is_not_loaded(caem, tmp_path):
    torch.save({"path": pathlib.PurePosixPath("x")}, tmp_path / "w.pkl")
    assert "more than tensors" in caem(*import_flags(tmp_path / "w.pkl", tmp_path, 2, 6), status=2).err
