"""Each backbone's loss with two moments, on made-up outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BACKBONES, tiny_settings

from caem_jax.backbones import evidence
from caem_jax.backbones.build import blank_inputs, build_model
from caem_jax.batch import Labels, Sizes

SIZES = Sizes(32, 6, 11)
EARLY, LATE, NONE = (0.125, 0.25), (0.5, 0.875), (0, 0)
ABOUT_ONE = {"contrast", "word", "presence"}


@pytest.mark.parametrize("variant", [*(name for name in BACKBONES if name != "release"), "robust"])
def test_a_loss_counts_every_moment_in_any_order_and_ignores_padding(variant):
    model = build_model(tiny_settings(variant).model, SIZES)
    shapes = jax.eval_shape(model.init_with_output, jax.random.key(0), *blank_inputs(model, SIZES))[0]
    random = np.random.default_rng(0)

    def made_up(leaf):
        one = np.sort(random.random((1, *leaf.shape[2:]), np.float32)) if leaf.dtype.kind == "f" else np.int32([8])
        return one.repeat(4, axis=0)

    moments = np.float32([[EARLY, LATE], [LATE, EARLY], [EARLY, NONE], [LATE, NONE]])
    ids = np.arange(4)
    labels = Labels(moments[:, 0], np.ones(4), ids, ids, np.full((4, 1), -1), moments[:, 1:])
    outputs = jax.tree.map(made_up, shapes)
    losses = jax.jit(lambda o, a: [model.backbone.losses(o, each) for each in (a, a._replace(further=None))])
    several, one = jax.device_get(losses(outputs, labels))
    for name in set(several) - ABOUT_ONE:
        both, swapped, early, late = several[name]
        assert both == pytest.approx(swapped, rel=1e-5) and both != early and both != late, name
        np.testing.assert_allclose([early, late], one[name][2:], rtol=1e-5, err_msg=name)
    if name := {"curves": "score", "robust": "score", "vslnet": "span"}.get(variant):
        assert several[name][0] == pytest.approx(one[name][2:] @ [0.25, 0.75], rel=1e-5), "mixed by length"


def test_context_finds_the_edges_of_a_scene_and_its_step_that_the_sentence_missed():
    scenes = np.eye(3, dtype=np.float32)[[0] * 5 + [1] * 6 + [2] * 5]
    tokens = jnp.asarray(scenes - scenes.mean(axis=0))[None]
    near_start, near_end, far_start, _ = np.array(jax.jit(evidence.edge_curves)(tokens))[:, 0]
    assert set(np.argsort(near_start[1:])[-2:] + 1) == {5, 11} and set(np.argsort(near_end[:-1])[-2:]) == {4, 10}
    assert far_start[5] > far_start[7] > near_start[7], "the further reach still sees the edge"
    similarity = jnp.zeros((1, 16)).at[0, 5:9].set(2)
    likeness = np.array(jax.jit(evidence.likeness_curve)(tokens, similarity))[0]
    assert likeness[10] == likeness[6] > 1 > likeness[11]
