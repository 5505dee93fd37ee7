"""What a model makes of TCA's edits, its attention, and the notebook that draws them."""

import re
import resource
import subprocess
import sys

import h5py
import matplotlib
import numpy as np
import pytest
from helpers import BACKBONES, ROOT, example_blocks, mixed_batches, random_rows, read_json, untrained_model, write_hdf5
from matplotlib import pyplot

import caem_jax
from caem_jax.backbones.analysis import labelled_attention
from caem_jax.data.augmentations import Delay
from caem_jax.data.vocabulary import WholeSentences
from caem_jax.evaluation.examples import tca_examples
from caem_jax.inference.grounder import _word_labels
from caem_jax.paper import tca
from caem_jax.storage.model_folder import save_model


def test_a_run_without_a_long_event_stores_both_edits(tiny_run):
    short, long = read_json(tiny_run / "examples.json")["tca"]
    assert [(each["kind"], each["is_excerpt"]) for each in (short, long)] == [("short", False), ("long", True)]
    (start, end), moved = short["moments"]
    assert moved == pytest.approx([start + 0.7 * (1 - end), end + 0.7 * (1 - end)])
    (start, end), moved = long["moments"]
    # ρ₂ = 0.7 · 3 · 0.6 goes in front.
    assert end - start == pytest.approx(0.6) and moved == pytest.approx([(start + 1.26) / 2.26, (end + 1.26) / 2.26])


@pytest.mark.parametrize(("rule", "kinds"), [("paper", ["short", "long"]), ("release", ["short"])])
def test_the_examples_of_tca_are_whole_videos_where_the_data_has_both_kinds(rule, kinds):
    examples = tca_examples(mixed_batches(overrides={"tca.rule": rule})[2])
    assert [example["kind"] for example in examples] == kinds
    for example in examples:
        assert not example["is_excerpt"] and (np.ptp(example["moments"][0]) >= 0.5) == (example["kind"] == "long")


def exported(folder, saved, labels, videos):
    save_model(saved, folder / "model")
    (folder / "labels.csv").write_text(labels)
    data = {"data.annotations": folder / "labels.csv", "data.features": write_hdf5(folder / "features.h5", videos)}
    caem_jax.export(folder / "model", folder / "analysis.h5", "analysis", counterfactuals=True, overrides=data)
    with h5py.File(folder / "analysis.h5") as file:
        return {name: file[name][()] for name in file}


@pytest.mark.parametrize("variant", BACKBONES)
def test_an_edited_video_gives_what_the_same_video_spliced_by_hand_gives(variant, tmp_path, monkeypatch):
    own, lent = (rows - rows.mean(axis=0) for rows in (random_rows(6), random_rows(6, seed=1)))
    # Both other videos have the same event, since either may lend it.
    videos = {"own": own, "other": lent, "spliced": np.concatenate([lent, own])}
    labels = "video,start,end,query,duration\nother,0,30,w3,30\nown,5,20,w1 w2,30\nspliced,0,30,w4,60\n"
    labels += "spliced,35,50,w1 w2,60\n"
    monkeypatch.setattr(Delay, "__call__", lambda _, moment, __, other: tca.prepended(moment, other, np.ones(4)))
    saved = untrained_model(variant, {"tca.rule": "paper", "caf.enabled": True})
    file = exported(tmp_path, saved, labels, videos)
    assert file["is_edited"][1] and file["borrowed_video"][1] in (b"other", b"spliced")
    assert file["edit_pieces"][1, 1].tolist() == [0, 1, 0.5] and file["edit_borrowed"][1].tolist() == [1, 0, 0, 0]
    names = [name.removeprefix("edited_") for name in file if name.startswith("edited_")]
    assert {"truth", "duration", "factual_scores", "counterfactual_true_event"} <= set(names)
    for name in names:
        np.testing.assert_allclose(file[f"edited_{name}"][1], file[name][3], atol=2e-4, err_msg=name)
    assert not np.allclose(file["factual_scores"][1], file["factual_scores"][3], atol=2e-4, equal_nan=True)
    assert not np.allclose(file["factual_true_event"][2], file["factual_true_event"][3], atol=2e-4)


def test_an_event_that_tca_cannot_move_stays_and_is_marked(tmp_path):
    labels = "video,start,end,query,duration\nv,0,20,w1,30\nv,3,6,w1,30\n"  # A long one needs another video.
    file = exported(tmp_path, untrained_model("", {"caf.enabled": False}), labels, {"v": random_rows(30)})
    assert file["is_edited"].tolist() == [False, True] and file["borrowed_video"].tolist() == [b"", b""]
    np.testing.assert_allclose(file["edited_factual_scores"][0], file["factual_scores"][0], atol=1e-5)
    start, end = file["edited_truth"][1]
    assert start > 3 and end == pytest.approx(start + 3) and "counterfactual_true_event" not in file
    # The same video and sentence, so only the label can part them.
    assert not np.allclose(*file["factual_true_event"], atol=1e-3) and np.allclose(*file["factual_event"], atol=1e-5)


def test_an_export_that_does_not_fit_the_disk_fails_and_the_old_one_stays(tiny_run, tmp_path):
    caem_jax.export(tiny_run, path := tmp_path / "analysis.h5", "analysis")
    whole = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"analysis\.h5"):
            caem_jax.export(tiny_run, path, "analysis")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]


def test_counterfactuals_need_labels_and_the_analysis_format(caem, tmp_path):
    with pytest.raises(caem_jax.CaemError, match="no labels, so TCA has no event to move"):
        exported(tmp_path, untrained_model(), "video,query,duration\nv,w1,30\n", {"v": random_rows(30)})
    output = caem(
        "export", f"--model={tmp_path / 'model'}", f"--output={tmp_path / 'a'}", "--counterfactuals", status=2
    )
    assert "--counterfactuals goes with --format=analysis" in output.err and not (tmp_path / "analysis.h5").exists()


def numbered(name, count):
    return [f"{name} {number}" for number in range(count)]


WORDS = ["w1", "w2"]
TOKENS = {
    "": {"encoders/layers": [[*numbered("clip", 9), "CLS", *WORDS]] * 2},
    "release": {
        "encoders/video_layers/block": [numbered("clip", 9)] * 2,
        "encoders/word_layers/block": [WORDS, WORDS],
        "encoders/layers/visual/0": [WORDS, WORDS + WORDS],
        "encoders/layers/visual/1": [numbered("clip", 9), numbered("clip", 9) + WORDS],
        "encoders/layers/text": [WORDS, WORDS + numbered("clip", 9)],
    },
    "vslnet": {"encoders/features/0": [WORDS, WORDS]}
    | dict.fromkeys(["encoders/features/1", "head/features/0", "head/features/1"], [numbered("clip", 6)] * 2),
    "detr": {
        "encoders/layers": [numbered("clip", 8) + WORDS] * 2,
        "head/decoder_0": [numbered("slot", 10), numbered("clip", 8) + WORDS],
        "head/decoder_0/queries": [numbered("slot", 10)] * 2,
    },
}


@pytest.mark.parametrize("variant", TOKENS)
def test_attention_has_a_label_for_each_token_and_does_not_depend_on_the_other_queries(variant):
    grounder = caem_jax.Grounder(untrained_model(variant, {"caf.enabled": True}))
    first, *_, last = found = grounder.attention(random_rows(6), ["W1 w2", *["w3 w4 w5"] * 16, "w1 w2"], 30)
    assert (
        len(found) == 18 and {name: [module["from"], module["to"]] for name, module in last.items()} == TOKENS[variant]
    )
    for name, module in last.items():
        weights = module["weights"]
        assert (len(weights), *weights.shape[-2:]) == (2, len(module["from"]), len(module["to"]))
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)  # So only padding was cut.
        np.testing.assert_allclose(weights, first[name]["weights"], atol=1e-5)
        assert not np.allclose(*weights, atol=1e-3)


def test_whole_sentences_and_unknown_modules_get_numbered_labels():
    class Encoder(caem_jax.SentenceEncoder):
        def encode(self, sentences):
            return caem_jax.EncodedSentences(np.ones((1, 2, 4)), np.ones((1, 2), bool), np.ones((1, 4)))

    (words,) = _word_labels(WholeSentences(Encoder, 8).sentences(["a b"]), np.zeros(1, int), 4)
    assert words == ["SENTENCE", "token 0", "token 1", ""]
    own = labelled_attention(caem_jax.Matcher(), {"encoders/own": np.ones((2, 1, 1, 2))}, 33, words)["encoders/own"]
    assert (own["from"], own["to"]) == (["place 0"], ["place 0", "place 1"])


ON_FOUR_DEVICES = """
import jax, numpy as np
from caem_jax import files
from caem_jax.storage.checkpoints import Checkpoints

jax.config.update("jax_num_cpu_devices", 4)
sharded = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
with Checkpoints(files.absolute("runs/demo/checkpoints")) as checkpoints:
    for step in (9, 10):
        kernel = jax.device_put(step + np.arange(8, dtype=np.float32), sharded)
        state = {"params": {"kernel": kernel}, "average": None}
        checkpoints.save(step, {"state": state, "best": {"kernel": -kernel}}, {})
"""


def test_the_docs_recipe_restores_a_checkpoint_from_other_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-c", ON_FOUR_DEVICES], check=True)
    (recipe,) = (block for block in example_blocks("files.md", "python") if "orbax" in block)
    exec(recipe, names := {})
    assert names["arrays"]["state"]["params"]["kernel"].tolist() == list(range(10, 18))
    assert names["variables"]["params"]["kernel"].tolist() == list(range(-10, -18, -1))


def test_the_notebook_runs_on_the_demo_and_is_stored_without_outputs(tiny_run, tmp_path, monkeypatch):
    cells = [cell for cell in read_json(ROOT / "docs" / "analysis.ipynb")["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    source = "\n".join("".join(cell["source"]) for cell in cells)
    assert set(re.findall(r"caem_jax\.(\w+)", source)) <= set(caem_jax.__all__)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "demo").symlink_to(tiny_run)
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path / "docs")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: (shown.append(pyplot.gcf()), pyplot.close()))
    with matplotlib.rc_context({"backend": "agg"}):
        exec(source, names := {})
    assert len(shown) == 5
    data, row = names["data"], names["row"]
    np.testing.assert_allclose(names["answers"]["chosen on val"], data["moments"][row, 0, :2], atol=1e-3)
    # The strip of the edit shows the event's own footage inside the moved label.
    in_event = np.interp(names["truth"]["edited_"][row].mean(), names["times"], names["footage"]["edited_"])
    assert in_event == pytest.approx(names["truth"][""][row].mean(), abs=1e-3)
