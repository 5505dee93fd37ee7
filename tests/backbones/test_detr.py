"""DETR's matching and losses, and how branches without a grid are fused, against values worked out by hand."""

import itertools
import shutil
from math import log

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import TINY, json_lines, logged_losses, own_data, predictions_of, read_lines

import caem_jax
from caem_jax.backbones import detr
from caem_jax.backbones.counterfactual import pair_proposals
from caem_jax.batch import Labels
from caem_jax.paper.caf import fuse
from caem_jax.paper.heads import Proposals
from caem_jax.paper.nms import suppress


@pytest.mark.parametrize("queries", [4, 2])
def test_the_matching_is_the_cheapest_of_all(queries):
    costs = np.random.default_rng(0).normal(size=(40, queries, 3)).astype(np.float32)
    costs[0] = np.nan  # It must still end.
    counts = np.arange(40) % 4
    found = np.array(jax.jit(jax.vmap(detr.matched))(costs, np.arange(3) < counts[:, None]))
    for cost, count, pairs in list(zip(costs, counts, found, strict=True))[1:]:
        size = min(int(count), queries)
        ways = itertools.product(
            itertools.permutations(range(queries), size), itertools.combinations(range(count), size)
        )
        assert pairs.sum() == size and pairs.sum(axis=0).max() <= 1 and pairs.sum(axis=1).max() <= 1
        assert cost[pairs].sum() == pytest.approx(min(cost[list(a), list(b)].sum() for a, b in ways), abs=1e-3)


@pytest.mark.parametrize(("queries", "moments"), [(10, 1), (10, 10), (40, 6), (3, 20)])
def test_the_matching_is_optaxs(queries, moments):
    costs = np.random.default_rng(1).normal(size=(30, queries, moments)).astype(np.float32)
    found = jax.jit(jax.vmap(detr.matched))(costs, np.ones((30, moments), bool))
    rows, columns = jax.jit(jax.vmap(optax.assignment.hungarian_algorithm))(costs)
    expected = np.zeros(costs.shape, bool)
    expected[np.arange(30)[:, None], rows, columns] = True
    np.testing.assert_array_equal(found, expected)


def test_too_many_pairs_are_refused():
    with pytest.raises(caem_jax.CaemError, match="at most 14 moments"):
        detr.matched(jnp.zeros((15, 15)), jnp.ones(15, bool))


def test_the_losses():
    spans = jnp.array([[[[0.5, 0.75], [0.9, 1.0], [0.0, 0.25]]]])
    outputs = detr.DetrOutputs(spans, jnp.zeros((1, 1, 3)), jnp.array([[0.1, 0, 0.3, 0.2]]), None, None)
    ids = jnp.zeros(1, int)
    further, levels = jnp.array([[[0.5, 1.0], [0, 0]]]), jnp.array([[0.5, 0, 1, 1]])
    labels = Labels(jnp.array([[0, 0.25]]), jnp.ones(1), ids, ids, ids[None], further, levels)
    terms = {
        name: term[0]
        for name, term in jax.jit(detr.Detr(clips=4, heads=1, feed_forward=1).losses)(outputs, labels).items()
    }
    # One query is exact, and one has half of its moment. Only clip 0 is too near clip 1, and clip 3 too near clip 0.
    expected = {"l1": (0.125 + 0.25) / 4, "giou": 0.25, "foreground": 2.1 / 3 * log(2), "saliency": 0.1 / 3 + 0.1 / 2}
    assert terms == pytest.approx(expected, rel=1e-5)


def test_generalised_iou_falls_with_the_gap():
    others = jnp.array([[0.0, 2], [1, 4], [2, 3], [3, 4]])
    np.testing.assert_allclose(detr.generalised_iou(jnp.array([[0.0, 2]]), others), [1, 0.25, 0, -0.25], atol=1e-6)


def test_branches_are_fused_by_their_spans_and_not_by_their_slots():
    factual = np.float32([[0, 0.2, 0.7], [0.5, 0.9, 0.6], [0.3, 0.4, 0.1]])
    counterfactual = np.float32([[0.6, 0.9, 0.8], [0, 0.3, 0.01], [0.95, 1, 0.3]])

    def ranked(weight, order):
        both = np.stack([factual, counterfactual[order]])[:, None]
        branches = jax.device_get(jax.jit(pair_proposals)(Proposals(both[..., :2], both[..., 2])))
        return suppress(*fuse(branches, weight), 0.5, 3)[0]

    # They agree on one place, at an IoU of 0.75. The doubtful span does not move the sure one that it overlaps.
    for order in ([0, 1, 2], [2, 0, 1]):
        np.testing.assert_allclose(ranked(1.0, order), [[0.55, 0.9, 0.625], [0, 0.2, 0.35], [0.95, 1, 0.15]], atol=1e-6)
    np.testing.assert_allclose(ranked(0.0, [0, 1, 2]), factual, atol=1e-6)


@pytest.mark.slow
def test_seeds_train_on_several_rated_moments_and_resume_exactly(tmp_path):
    rated = {"relevant_clip_ids": [0, 3, 4], "saliency_scores": [[4, 3, 4], [1, 2, 1], [3, 3, 2]]}
    common = {"query": "a person sits", "duration": 10, "relevant_windows": [[0, 2], [6, 10]], **rated}
    data = own_data(tmp_path) | {"data.annotations": tmp_path / "moments.jsonl"}
    data["data.annotations"].write_text(json_lines(*({"qid": n, "vid": f"v{n}", **common} for n in range(10))))
    sizes = {key: value for key, value in TINY.items() if "head_hidden" not in key and "embedding" not in key}
    config = caem_jax.load_config("custom:small,detr", sizes | data | {"train.batch_size": 4, "train.epochs": 2})
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    caem_jax.train_seeds(config, whole, [0, 1])
    last = str(len(logged_losses(whole / "seed_0")))
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("metrics.json", "predictions", last))
    caem_jax.train_seeds(config, resumed, [0, 1])
    for seed in ("seed_0", "seed_1"):
        assert logged_losses(resumed / seed) == logged_losses(whole / seed)
        assert predictions_of(resumed / seed) == predictions_of(whole / seed)
    assert len(read_lines(whole / "seed_0" / "predictions" / "val.jsonl")[0]["pred_saliency_scores"]) == 5
