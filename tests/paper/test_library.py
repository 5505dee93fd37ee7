"""The paper's public names, on plain arrays."""

import contextlib
import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
from helpers import FIXTURES, ROOT, example_blocks, random_rows, tiny_settings, untrained_model
from hypothesis import given, settings
from hypothesis import strategies as st

import caem_jax
from caem_jax import CAEM, CaemError, Grounder, caem_loss, load_model, pool_clips, tca, top_moments
from caem_jax.backbones.build import Objective, build_model, init_params
from caem_jax.batch import Batch, Labels, Sampling, Sizes, Text, Video
from caem_jax.config.loading import read_settings
from caem_jax.data.pooling import pool, running_sums
from caem_jax.paper.heads import Proposals
from caem_jax.paper.losses import word_classes
from caem_jax.paper.tca import Piece, delayed
from caem_jax.paper.transformer import masked_places
from caem_jax.storage.model_folder import save_model

SIZES = {"hidden": 16, "layers": 1, "heads": 2, "feed_forward": 16, "head_hidden": 16, "embedding": 8, "tokens": 9}
MODEL = CAEM(**SIZES, word_classes=11)
KEY = jax.random.key(0)
BATCH = {
    "features": random_rows(4 * 20).reshape(4, 20, 32),
    "rows": np.array([20, 7, 1, 13]),
    "words": random_rows(4 * 5, 6).reshape(4, 5, 6),
    "word_counts": np.array([5, 3, 1, 4]),
    "moments": np.float32([[0.1, 0.3], [0.2, 0.9], [0, 1], [0.5, 0.51]]),
}
IDS = {
    "word_ids": np.arange(20).reshape(4, 5),
    "video_ids": np.array([0, 1, 1, 2]),
    "event_ids": np.array([0, 1, 1, 2]),
}
INPUTS = (random_rows(4 * 9).reshape(4, 9, 32), BATCH["words"], BATCH["word_counts"])
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
compiled_pooling = jax.jit(pool_clips)
compiled_tca = jax.jit(tca, static_argnames="tokens")


@pytest.fixture(scope="module")
def variables():
    return jax.jit(MODEL.init)(KEY, *INPUTS)


def test_the_paper_is_small_and_needs_nothing_else_of_ours():
    code = "import sys, caem_jax.paper.losses, caem_jax.paper.nms\n"
    code += "for name, module in sys.modules.items(): name.startswith('caem_jax') and print(module.__file__)"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    files = {ROOT / path for path in printed.splitlines()}
    assert files >= set(ROOT.glob("caem_jax/paper/*.py")) and len(files) <= 12
    assert sum(len(path.read_text().splitlines()) for path in files) <= 1500


@settings(max_examples=30)
@given(st.sampled_from([1, 2, 3, 31, 32, 33, 64, 999, 2000]), st.booleans(), st.sampled_from([0, 0.01, 1]))
def test_plain_pooling_equals_the_pipelines_and_ignores_padding(rows, center, change):
    video = 3 * random_rows(1, 4) + change * random_rows(rows, 4, seed=rows)
    padded = np.pad(video, ((0, 2000 - rows), (0, 0)), constant_values=np.nan)
    expected, _ = pool(running_sums(video, center), Sampling("instants", 33))
    np.testing.assert_allclose(compiled_pooling(padded[None], np.array([rows]), center=center)[0], expected, atol=1e-4)


@settings(max_examples=40)
@given(st.integers(0, 99), st.floats(0, 0.9), st.floats(0.005, 1), st.sampled_from([1, 7, 48, 2000]))
def test_tca_equals_the_pipelines_edit_for_the_same_draw(seed, start, length, rows):
    moments = np.float32([[start, min(start + length, 1)], [0.3, 0.31]])
    features, counts = random_rows(4000, 4).reshape(2, 2000, 4), np.array([rows, 500])
    key = jax.random.key(seed)
    clips, moved = compiled_tca(key, features, counts, moments, 1.0)
    draws = np.float64(jax.random.uniform(key, (3, 2))[1])
    edits = delayed(np.float64(moments), draws, np.float64(moments[::-1]))
    pieces = list(map(Piece, *edits.pieces[0].T, edits.borrowed[0]))
    own, other = running_sums(features[0, :rows], False), running_sums(features[1, :500], False)
    expected, _ = pool(own, Sampling("instants", 33), pieces, edits.stretch[0], other)
    np.testing.assert_allclose(clips[0], expected, atol=1e-4)
    np.testing.assert_allclose(moved, edits.moment, atol=1e-6)


def test_tca_edits_with_its_chance_and_borrows_only_from_other_videos():
    videos = np.arange(400) % 4
    features, rows = np.eye(4, dtype=np.float32)[videos][:, None], np.ones(400, int)
    moments = np.tile(np.float32([0, 0.8]), (400, 1))
    clips, moved = jax.device_get(compiled_tca(KEY, features, rows, moments, 0.25, video_ids=videos))
    is_edited = moved[:, 0] > 0
    assert is_edited.mean() == pytest.approx(0.25, abs=0.07)
    close(clips[~is_edited], features[~is_edited].repeat(33, axis=1))
    borrowed = (clips[:, 0] * (1 - features[:, 0]))[is_edited]
    assert (borrowed.sum(axis=1) > 0).all() and borrowed.any(axis=0).all()
    clips, moved = compiled_tca(KEY, features, rows, moments, 1.0, video_ids=0 * videos)
    np.testing.assert_array_equal(moved, moments)


def test_moments_in_seconds_and_too_many_rows_give_nan_and_no_wrong_numbers():
    moments = np.float32([[0, 6.9], [0.5, 1.05], [0.4, 0.2], [0.1, 0.2]])
    clips, moved = compiled_tca(KEY, BATCH["features"], np.array([20, 20, 20, 21]), moments, 0.0)
    close(moved, [[np.nan] * 2, [0.5, 1], [np.nan] * 2, [0.1, 0.2]])
    assert np.isnan(clips).any(axis=(1, 2)).tolist() == [False, False, False, True]


def test_the_fields_default_to_the_trainers_values(tmp_path):
    model, _, _ = load_model(saved_folder(tmp_path))
    assert model == MODEL.copy(dropout=0.1)
    paper = read_settings("charades_cd")
    backbone = build_model(paper.model, Sizes(4, 4, 10_728)).backbone
    for name in (*SIZES.keys() - {"tokens"}, "dropout", "offsets", "word_classes"):
        assert getattr(backbone, name) == getattr(CAEM(), name), name
    assert (CAEM().tokens, CAEM().weight, CAEM().nms) == (backbone.clips + 1, paper.ranking.weight, paper.ranking.nms)


@pytest.mark.parametrize(
    ("variant", "overrides", "fields"),
    [
        ("", {}, {}),
        ("printed", {}, {}),
        ("", {"caf.enabled": False, "model.offsets": False}, {"branches": 1, "offsets": False}),
    ],
)
def test_weights_and_losses_are_the_trainers_with_its_very_dropout(variant, overrides, fields):
    config, sizes, model = tiny_settings(variant, overrides).model, Sizes(32, 6, 11), MODEL.copy(**fields)
    trained = build_model(config, sizes)

    @jax.jit
    def both(key):
        variables = model.init(key, *INPUTS)
        ours = caem_loss(model, variables, key, **BATCH, **IDS, probability=1, printed=variant == "printed")
        for_tca, for_words, for_dropout = jax.random.split(key, 3)
        video = (BATCH["features"], BATCH["rows"])
        edited, moved = tca(for_tca, *video, BATCH["moments"], 1, 9, video_ids=IDS["video_ids"])
        views = [(pool_clips(*video, 9), BATCH["moments"]), (edited, moved)][-model.branches :]
        clips, moments = map(jnp.stack, zip(*views, strict=True))
        masked = masked_places(jax.random.uniform(for_words, (4, 5)), BATCH["word_counts"], 0.15)
        classes = word_classes(IDS["word_ids"], masked, 11)
        batch = Batch(
            Video(clips, jnp.full(clips.shape[:2], 9)),
            Text(BATCH["words"], BATCH["word_counts"], np.zeros((4, 5, 16), np.uint8), masked),
            Labels(moments, jnp.ones(clips.shape[:2]), IDS["video_ids"], IDS["event_ids"], classes),
        )
        params = init_params(trained, sizes, key)
        return (variables["params"], ours), (params, Objective(config, trained)(params, batch, for_dropout))

    ours, theirs = both(KEY)
    jax.tree.map(close, ours, theirs)
    loss, terms = ours[1]
    if variant == "printed":
        assert set(terms) == {"score", "offset", "contrast", "word", "consistency"}
        close(loss, sum(terms.values()))


def test_it_maps_over_weights_and_has_a_gradient_for_each_part(variables):
    gradient = jax.value_and_grad(lambda each: caem_loss(MODEL, each, KEY, **BATCH), has_aux=True)
    stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x, x]), variables)
    (losses, terms), gradients = jax.jit(jax.vmap(gradient))(stacked)
    assert "word" not in terms and losses[0] == pytest.approx(losses[2]) and losses[0] != pytest.approx(losses[1])
    for path, array in jax.tree.leaves_with_path(gradients):
        name = jax.tree_util.keystr(path)
        assert np.isfinite(array).all() and array.any() != ("word_classifier" in name or "mask" in name), name


def test_top_moments_clips_suppresses_and_pads():
    output = Proposals(jnp.array([[[-0.2, 0.5], [0, 0.4], [0.9, 0.6], [0.6, 1.2]]]), jnp.array([[0.9, 0.8, 0.7, 0.1]]))
    spans, scores = jax.jit(top_moments, static_argnums=1)(output, 3)
    close(spans, [[[0, 0.5], [0.6, 1], [np.nan, np.nan]]])
    close(scores, [[0.9, 0.1, np.nan]])
    close(jax.grad(lambda x: top_moments(output._replace(scores=x), 2).scores.sum())(output.scores), [[1, 0, 0, 1]])


@contextlib.contextmanager
def as_outside_the_tests():
    """Where no annotation is checked."""
    jaxtyping.config.update("jaxtyping_disable", True)
    try:
        yield
    finally:
        jaxtyping.config.update("jaxtyping_disable", False)


@pytest.mark.parametrize("name", [*BATCH, *IDS])
@pytest.mark.parametrize("spoil", [lambda x: x[0], lambda x: x[:, None], lambda x: x.tolist()])
def test_a_wrong_shape_is_named(variables, name, spoil):
    batch = BATCH | IDS
    with as_outside_the_tests(), pytest.raises(CaemError, match=f"^{name} must be an array of the shape"):
        caem_loss(MODEL, variables, KEY, **batch | {name: spoil(batch[name])})


@pytest.mark.parametrize(
    ("place", "spoilt", "message"),
    [
        (0, np.s_[:, :8], r"clips must be an array of the shape \[batch, 9, width\], not \[4, 8, 32\]"),
        (2, np.s_[:3], r"word_counts must be an array of the shape \[batch=4\], not \[3\]"),
        (0, np.s_[..., :31], "clips are 31 wide, but the model's variables were made for 32"),
        (1, np.s_[..., :5], "words are 5 wide"),
    ],
)
def test_the_model_names_a_wrong_input(variables, place, spoilt, message):
    inputs = [array[spoilt] if number == place else array for number, array in enumerate(INPUTS)]
    with pytest.raises(CaemError, match=message):
        jax.eval_shape(MODEL.apply, variables, *inputs)


def saved_folder(folder, variant="", overrides=None):
    save_model(untrained_model(variant, overrides), folder / "model")
    return folder / "model"


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [("", {"caf.weight": 2, "eval.nms": 0.2}), ("robust", {}), ("release", {}), ("tan2d", {}), ("detr", {})],
)
def test_a_loaded_model_gives_the_grounders_answers(tmp_path, variant, overrides):
    folder, videos, sentences = (
        saved_folder(tmp_path, variant, overrides),
        [random_rows(40), random_rows(7)],
        ["w1 w2", "w3"],
    )
    model, variables, inputs = load_model(folder)
    spans, scores = top_moments(jax.device_get(jax.jit(model.apply)(variables, *inputs(sentences, videos))), 2)
    grounder = Grounder.load(folder)
    for number, (video, sentence) in enumerate(zip(videos, sentences, strict=True)):
        expected = np.array(grounder.ground(video, sentence, 30, top_k=2))
        close(np.column_stack([30 * spans[number], scores[number]])[: len(expected)], expected, atol=1e-4)
    assert isinstance(model, CAEM) == (not variant)
    np.testing.assert_array_equal(inputs(sentences, videos[0])[0][1], inputs(sentences, videos)[0][0])


def test_models_that_need_more_than_the_arrays_are_sent_to_the_grounder(tmp_path):
    for folder in (FIXTURES / "format_2" / "aligned_model", saved_folder(tmp_path, "vslnet")):
        with pytest.raises(CaemError, match=r"caem_jax\.Grounder"):
            load_model(folder)


def test_the_docs_examples_run_and_their_subclasses_change_the_answer(tmp_path, monkeypatch):
    save_model(untrained_model(), tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)
    names = {}
    blocks = example_blocks("library.md", "python")
    tiny = re.sub(r"CAEM\(\)", f"CAEM(**{SIZES})", "\n".join(blocks)).replace(
        "pool_clips(features, rows", "pool_clips(features, rows, 9"
    )
    with pytest.warns(match="no vector"):
        exec(tiny, names)
    assert np.isfinite(names["loss"]) and names["spans"].shape == (1, 5, 2)
    variables = jax.jit(MODEL.init)(KEY, *INPUTS)
    models = [kind(**SIZES, word_classes=11) for kind in (caem_jax.CAEM, names["BestBranch"], names["MeanCells"])]
    plain, best, means = (jax.jit(model.apply)(variables, *INPUTS) for model in models)
    close(best.scores, np.maximum(plain.factual.scores, plain.counterfactual.scores))
    is_short = np.diff(MODEL.cells)[:, 0] == 1
    assert not np.allclose(means.scores[:, ~is_short], plain.scores[:, ~is_short], atol=1e-5)
