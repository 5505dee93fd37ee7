"""One contract for every backbone, and the round trip of every export that applies to it."""

import functools
import json
import re

import h5py
import jax
import numpy as np
import pytest
from helpers import BACKBONES, TINY, random_rows, tiny_settings, untrained_model, write_hdf5

from caem_jax import Grounder
from caem_jax.backbones import release
from caem_jax.backbones.build import Objective, blank_inputs, build_model, param_shapes
from caem_jax.backbones.tan2d import damp_while_short, max_pooled_map
from caem_jax.batch import Sizes
from caem_jax.config.loading import read_settings
from caem_jax.data.pooling import running_sums
from caem_jax.paper.heads import MapOutputs
from caem_jax.paper.layers import project
from caem_jax.paper.nms import suppress
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import flat_weights, restore_model, save_model
from caem_jax.training.data import make_batches

ROWS, QUERY = random_rows(6), "w1 w2"


@pytest.fixture(
    scope="module",
    params=[pytest.param(v, marks=pytest.mark.slow if v == "release" else ()) for v in BACKBONES],
    ids=lambda variant: variant or "matcher",
)
def saved(request):
    paper = {"tca.probability": 1, "tca.rule": "paper", "caf.enabled": True, "loss.consistency": 0.01}
    return untrained_model(request.param, paper)


@pytest.fixture(scope="module")
def grounder(saved):
    return Grounder(saved)


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    save_model(saved, path := tmp_path_factory.mktemp("model"))
    return path


def awkward_batch(saved):
    """A moment that fills its video, one shorter than a row, a one-word query, a video of zeros, and two moments."""
    videos = {"full": random_rows(10), "sparse": random_rows(12), "zeros": np.zeros((1, 32))}
    queries = [
        Query(0, "full", "w1 w2 w3", 10, ((0, 10),)),
        Query(1, "sparse", "w4 w5", 120, ((31, 33),)),
        Query(2, "zeros", "w6", 0.4, ((0.39, 0.4),)),
        Query(3, "full", "w7 w1", 10, ((1, 4), (6, 8))),
    ]
    sentences = saved.text().sentences(query.sentence for query in queries)
    sums = {name: running_sums(rows, False) for name, rows in videos.items()}
    return make_batches(saved.settings, saved.sizes, queries, sentences, sums.__getitem__, 3).batch(0)


def test_awkward_moments_give_finite_losses_and_both_branches_learn_without_the_host(saved):
    (model, params), batch = restore_model(saved), awkward_batch(saved)
    gradient = jax.jit(jax.grad(Objective(saved.settings.model, model), has_aux=True))
    traced = gradient.trace(params, batch, jax.random.key(0))
    assert not re.search(r"while\[|callback", str(traced.jaxpr)), "A device would wait for the host."
    gradients, terms = traced.lower().compile()(params, batch, jax.random.key(0))
    assert "consistency" in terms and all(0 < term < np.inf for term in terms.values())
    for name, gradient in flat_weights(gradients).items():
        assert np.isfinite(gradient).all(), name
        if name.endswith("kernel"):
            assert all(own.any() for own in (gradient if name.startswith("encoders") else [gradient])), name


def test_encoders_are_unshared_and_the_head_is_shared(saved):
    single = param_shapes(build_model(saved.settings.model, saved.sizes).copy(branches=1), saved.sizes)
    double = restore_model(saved)[1]
    assert jax.tree.map(np.shape, double.get("head")) == jax.tree.map(lambda leaf: leaf.shape, single.get("head"))
    assert {len(leaf) for leaf in jax.tree.leaves(double["encoders"])} == {2}


def test_bfloat16_computes_with_float32_weights_and_losses(saved):
    model, params = restore_model(saved)
    loss_terms = functools.partial(model.copy(dtype="bfloat16").apply, further=[], method="loss_terms")
    traced = jax.jit(loss_terms).trace({"params": params}, awkward_batch(saved))
    assert "bf16" in str(traced.jaxpr) and {leaf.dtype.name for leaf in traced.out_info.values()} == {"float32"}


def assert_same_answer_beside_a_long_query(grounder):
    beside_a_long_query = grounder.ground_many(ROWS, ["w3 " * 30, QUERY], duration=30)[1]
    np.testing.assert_allclose(grounder.ground(ROWS, QUERY, duration=30), beside_a_long_query, atol=1e-4)


def test_an_answer_does_not_depend_on_its_batch(grounder):
    assert_same_answer_beside_a_long_query(grounder)


@pytest.mark.parametrize(("rows", "duration"), [(1, 0.4), (2, 600), (20_000, 600)])
def test_odd_lengths_give_valid_spans(grounder, rows, duration):
    moments = grounder.ground(random_rows(rows), QUERY, duration=duration)
    assert moments and all(0 <= m.start < m.end <= duration and 0 <= m.score <= 1 for m in moments)
    assert [m.score for m in moments] == sorted((m.score for m in moments), reverse=True)


def test_saliency_is_the_models_own_or_else_follows_its_spans(saved, grounder):
    saliency, best = grounder.saliency(ROWS, QUERY, 16), grounder.ground(ROWS, QUERY, 16)[0]
    assert saliency.shape == (8,) and np.ptp(saliency) > 0
    if saved.settings.model.backbone.name == "detr":  # Its 8 tokens are the clips.
        np.testing.assert_allclose(saliency, grounder.analyse(ROWS, QUERY, 16)["saliency"], atol=1e-5)
    else:
        assert saliency[int((best.start + best.end) / 4)] > 0


def test_model_folder_round_trip(caem, grounder, folder, tmp_path):
    caem("export", f"--model={folder}", f"--output={tmp_path / 'copy'}")
    assert Grounder.load(tmp_path / "copy").ground(ROWS, QUERY, 30) == grounder.ground(ROWS, QUERY, 30)


def test_npz_round_trip(caem, saved, folder, tmp_path):
    caem("export", f"--model={folder}", f"--output={tmp_path / 'w.npz'}", "--format=npz")
    arrays = np.load(tmp_path / "w.npz", allow_pickle=False)
    for name, weight in saved.weights.items():
        branches = [name.replace("encoders", branch, 1) for branch in ("factual", "counterfactual")]
        np.testing.assert_array_equal(arrays[name] if name in arrays else [arrays[b] for b in branches], weight)
    assert json.loads(str(arrays["description"]))["config"]["model"]["hidden"] == 16


@pytest.fixture
def usual_locations():
    """Programs name their source files, as they do outside the tests."""
    before = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 10)
    yield
    jax.config.update("jax_traceback_in_locations_limit", before)


def test_stablehlo_round_trip(caem, saved, grounder, folder, tmp_path, usual_locations):
    caem("export", f"--model={folder}", f"--output={tmp_path / 'f'}", "--format=stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    text = saved.text().sentences([QUERY]).text(np.zeros(3, int), TINY["data.max_words"])
    seconds = [np.full(3, 30, np.float32)] if saved.settings.model.backbone.name == "curves" else []
    spans, scores = exported.call(*(x.repeat(3, axis=0) for x in grounder.encode(ROWS, 30).inputs), *text[:3], *seconds)
    top = suppress(np.asarray(spans).clip(0, 1), np.asarray(scores), saved.settings.ranking.nms, 5) * [30, 30, 1]
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert b"exports.py" not in (tmp_path / "f").read_bytes()
    np.testing.assert_allclose(top[2][~np.isnan(top[2, :, 0])], grounder.ground(ROWS, QUERY, 30), atol=1e-4)


def test_analysis_round_trip(caem, saved, grounder, folder, write, tmp_path):
    best = grounder.ground(ROWS, QUERY, 30)[0]
    table = write(
        "one.csv", f"video,start,end,query,duration\nv,1,2,{'w3 ' * 20},30\nv,{best.start},{best.end},{QUERY},30\n"
    )
    data = [
        f"--config.data.annotations={table}",
        f"--config.data.features={write_hdf5(tmp_path / 'f.h5', {'v': ROWS})}",
    ]
    caem("export", f"--model={folder}", f"--output={tmp_path / 'a.h5'}", "--format=analysis", *data)
    one, weight = grounder.analyse(ROWS, QUERY, 30), saved.settings.ranking.weight
    attention = one.pop("attention")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["query"].asstr()[1] == QUERY and file["iou"][1] == pytest.approx(1, abs=1e-4)
        for name, array in one.items():
            np.testing.assert_allclose(file[name][1], array, atol=1e-4, err_msg=name)
    assert ("saliency" in one) == ("fused_spans" in one) == (saved.settings.model.backbone.name == "detr")
    np.testing.assert_allclose(
        one["fused_scores"], (one["factual_scores"] + weight * one["counterfactual_scores"]) / (1 + weight), atol=1e-6
    )
    assert bool(attention) == (saved.settings.model.backbone.name not in ("tan2d", "curves"))
    for weights in attention.values():
        assert len(weights) == 2
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize(("variant", "proposals"), [("", 428), ("release", 428), ("tan2d", 1104), ("vslnet", 8256)])
def test_full_size_shapes(variant, proposals):
    sizes = Sizes(500, 300, 10_728)
    model = build_model(read_settings(f"anet_cd:{variant}").model, sizes)
    propose = functools.partial(model.init_with_output, jax.random.key(0), method="propose")
    assert jax.eval_shape(propose, *blank_inputs(model, sizes, 64, 18))[0].spans.shape == (2, 64, proposals, 2)


@pytest.mark.parametrize(("variant", "blind"), [("", "convolution"), ("robust", "none")])
def test_an_encoder_can_be_blind_to_absolute_position(variant, blind):
    def maps(positions):
        changes = {"model.positions": positions, "model.clips": 32, "model.consensus": False, "data.center": False}
        grounder = Grounder(untrained_model(variant, changes))
        videos = [np.pad(random_rows(8), ((at, 56 - at), (0, 0))) for at in (12, 32)]  # ten tokens apart
        early, late = (grounder.analyse(video, QUERY, 64)["fused_scores"] for video in videos)
        return early[6, 7:11], late[16, 17:21]

    assert np.allclose(*maps(blind), atol=1e-5) and not np.allclose(*maps("absolute"), atol=1e-5)


def test_consensus_scores_a_span_by_the_chance_of_a_hit():
    backbone = build_model(tiny_settings("robust").model, Sizes(32, 6, 11)).backbone
    cells, chances = list(map(tuple, backbone.cells.tolist())), {(0, 1): 0.4, (4, 6): 0.3, (5, 7): 0.3}
    logits = np.log([[chances.get(cell, 1e-12) for cell in cells]])
    outputs = MapOutputs(logits, np.zeros((1, len(cells), 2)), *[None] * 5)
    scores = dict(zip(cells, backbone.propose(outputs).scores[0].tolist(), strict=True))
    # (4, 7) has an IoU of 2/3 with both late cells. (4, 8) has exactly 1/2, which is no hit.
    assert [scores[cell] for cell in [(0, 1), (4, 6), (4, 7), (4, 8)]] == pytest.approx([0.4, 0.3, 0.6, 0], abs=1e-6)


def test_the_query_gate_sees_no_padding():
    assert_same_answer_beside_a_long_query(Grounder(untrained_model("robust")))


def test_without_offsets_spans_stay_on_the_grid():
    moments = Grounder(untrained_model("", {"model.offsets": False})).ground(ROWS, QUERY, duration=8)
    assert all(moment.start.is_integer() and moment.end.is_integer() for moment in moments)


def test_2d_tan_can_keep_the_scale_of_its_map():
    sizes = Sizes(32, 6, 11)
    video, text = jax.tree.map(np.ones_like, blank_inputs(build_model(tiny_settings("tan2d").model, sizes), sizes))

    def scale(keeps):
        model = build_model(tiny_settings("tan2d", {"model.layers": 3, "model.keep_scale": keeps}).model, sizes)
        return np.abs(jax.jit(model.init_with_output)(jax.random.key(0), video, text)[0].logits).max()

    assert scale(True) / scale(False) == pytest.approx((9 * 2**0.5) ** 3, rel=1e-3)


def test_with_no_share_of_its_position_prior_the_curves_backbone_treats_all_places_alike():
    def maps(share):
        grounder = Grounder(untrained_model("curves", {"model.clips": 32, "model.habit_share": share}))
        videos = [np.pad(random_rows(8), ((at, 56 - at), (0, 0))) for at in (24, 32)]  # four steps apart
        early, late = (grounder.analyse(video, QUERY, 64)["fused_scores"] for video in videos)
        return early[12, 13:17] / early[12, 15], late[16, 17:21] / late[16, 19]

    assert np.allclose(*maps(0), atol=0.02) and not np.allclose(*maps(1), atol=0.02)


def test_a_short_event_keeps_its_value_and_gets_a_damped_gradient():
    events = np.float32([[0.3, 0.4], [3, 4]])
    values, back = jax.vjp(damp_while_short, events)
    np.testing.assert_array_equal(values, events)
    np.testing.assert_allclose(back(np.ones_like(events))[0], [[0.25, 0.25], [1, 1]], rtol=1e-6)


def test_2d_tans_map_is_a_maximum_over_clips():
    clips = np.abs(random_rows(6, 3))
    pooled = np.asarray(max_pooled_map(clips[None]))[0]
    for first, last in np.ndindex(6, 6):
        np.testing.assert_array_equal(pooled[first, last], clips[first : last + 1].max(axis=0, initial=0))


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "changes"), [("", {"model.layers": 3}), ("release", {"caf.enabled": False})])
def test_a_gpus_form_gives_the_cpus_losses_and_gradients(monkeypatch, variant, changes):
    monkeypatch.setattr(release, "_CACHED_VALUES", 1)  # The CPU then runs the cells in parts.
    saved = untrained_model(variant, changes)
    inputs = (restore_model(saved)[1], awkward_batch(saved), jax.random.key(0))

    def traced(platform):
        objective = Objective(saved.settings.model, build_model(saved.settings.model, saved.sizes, platform))
        return jax.jit(jax.value_and_grad(objective, has_aux=True)).trace(*inputs)

    on_cpu, on_gpu = traced("cpu"), traced("gpu")
    assert not re.search("remat|optimization_barrier", str(on_gpu.jaxpr)) and "remat" in str(on_cpu.jaxpr)
    results = (each.lower().compile()(*inputs) for each in (on_cpu, on_gpu))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), *results)


def test_an_accelerators_order_of_work_gives_the_same_answer(saved):
    params, batch = restore_model(saved)[1], awkward_batch(saved)
    inputs = ({"params": params}, jax.tree.map(lambda views: views[0], batch.video), batch.text)
    answers = (
        jax.jit(build_model(saved.settings.model, saved.sizes, platform).apply)(*inputs) for platform in ("cpu", "gpu")
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), *answers)


@pytest.mark.parametrize("width", [2, 5])
def test_a_projection_has_the_gradients_of_a_product(width):
    x, kernel, weights = random_rows(8, 3).reshape(2, 4, 3), random_rows(3, width, 1), random_rows(8, width, 2)
    for_x, for_kernel = jax.vjp(project, x, kernel)[1](weights.reshape(2, 4, width))
    np.testing.assert_allclose(for_x.reshape(8, 3), weights @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(for_kernel, x.reshape(8, 3).T @ weights, atol=1e-5)


def test_answers_can_be_differentiated_in_forward_mode():
    saved = untrained_model("vslnet")
    model, params = restore_model(saved)
    propose = functools.partial(model.apply, method="propose")
    inputs = blank_inputs(model, saved.sizes)
    _, change = jax.eval_shape(lambda p: jax.jvp(lambda p: propose({"params": p}, *inputs), (p,), (p,)), params)
    assert change.scores.shape == (2, 1, len(model.backbone.cells))
