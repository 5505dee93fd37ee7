"""A run knows its data, and a model folder is whole or refused."""

import json
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, TINY, contents, flags, own_data, random_rows, read_json, write_hdf5
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from caem_jax import CaemError, Grounder, files, load_config
from caem_jax.config.loading import read_settings
from caem_jax.data import splits
from caem_jax.data.corpus import load_corpus
from caem_jax.main import main
from caem_jax.readers.annotations import Query
from caem_jax.readers.word_vectors import tokenise, tokenise_plainly
from caem_jax.storage.model_folder import read_saved_model
from caem_jax.storage.run_folder import RunFolder

SETTINGS = TINY | {"caf.enabled": False, "train.epochs": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert main(["--config=custom:small", *flags(SETTINGS | own_data(folder)), f"--workdir={folder / 'run'}"]) == 0
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "all")


@pytest.fixture
def home(trained):
    """A user's files with a run on them. Each test may edit them where they lie."""
    folder, pristine = trained
    shutil.rmtree(folder)
    return shutil.copytree(pristine, folder)


def train_flags(home, changes=None):
    names = {"data.annotations": "moments.csv", "data.features": "features.h5", "data.word_vectors": "vectors.txt"}
    data = {key: home / name for key, name in names.items()}
    return ["--config=custom:small", *flags(SETTINGS | data | (changes or {})), f"--workdir={home / 'run'}"]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("model", ["run", "exported", "format_1"])
def test_queries_on_training_videos_are_counted_and_the_others_scored(caem, home, write, model):
    run = shutil.copytree(FIXTURES / "format_1/run", home / model) if model == "format_1" else home / "run"
    if model == "exported":
        caem("export", f"--model={run}", f"--output={home / model}")
    train, val = ({json.loads(line)["vid"] for line in open(run / f"truth/{name}.jsonl")} for name in ("train", "val"))  # noqa: SIM115
    rows = [f"{video}.mp4,1,4,a person sits,10\n" for video in (*sorted(train)[:3], min(val))]
    header, features = (
        "video,start,end,query,duration\n",
        FIXTURES / "format_1/features" if model == "format_1" else home / "features.h5",
    )

    def evaluate(rows):
        data = {"data.annotations": write("other.csv", header + "".join(rows)), "data.features": features}
        return json.loads(caem("evaluate", f"--model={home / model}", *flags(data), "--json").out)

    result, alone = evaluate(rows), evaluate(rows[3:])
    assert result["seen_in_training"] == {"all": 3} and result["unseen"]["all"] == pytest.approx(alone["splits"]["all"])
    assert "3 of the 4 queries of all are on videos that the model trained on" in " ".join(result["notes"])
    assert alone["seen_in_training"] == {"all": 0} and "trained on." not in " ".join(alone["notes"])


def test_a_mended_file_keeps_the_runs_split(caem, home):
    before = read_json(home / "run/metrics.json")["splits"]["test"]
    edit(home / "moments.csv", "v0,1,4,a person sits", "v0,1,4,a person sits down")
    result = json.loads(caem("evaluate", f"--model={home / 'run'}", "--split=test", "--json").out)
    assert result["splits"]["test"]["n"] == before["n"] and result["seen_in_training"] == {"test": 0}
    assert "The annotations have changed since training." in result["notes"]

    write_hdf5(home / "features.h5", {f"v{n}": random_rows(20, 6, n) for n in range(30)})
    with (home / "moments.csv").open("a") as file:
        file.writelines(f"v{n},1,4,a person sits,10\n" for n in range(10, 30))
    result = json.loads(caem("evaluate", f"--model={home / 'run'}", "--json").out)
    assert {split: scores["n"] for split, scores in result["splits"].items()} == {"test": before["n"], "new": 20}
    assert not any("features" in note for note in result["notes"])
    message = caem(*train_flags(home), status=2).err
    assert "data.annotations" in message and "data.features" not in message


@given(st.integers(5, 60), st.integers(0, 59))
def test_a_mended_video_id_moves_at_most_one_other_video(count, typo):
    def taken(names):
        return {q.video for q in splits.carve([Query(0, name, "", 1, ()) for name in names], 0.2, "test")[1]}

    names = [f"v{n}" for n in range(count)]
    assert (
        len(
            (taken(names) ^ taken([f"w{n}" if n == typo else name for n, name in enumerate(names)]))
            - {f"v{typo}", f"w{typo}"}
        )
        <= 1
    )


def test_swapped_splits_are_refused_on_resume(caem, home):
    header, *rows = (home / "moments.csv").read_text().splitlines()

    def label(test_video):
        labelled = (f"{row},{'test' if row.startswith(f'v{test_video},') else 'train'}\n" for row in rows)
        (home / "moments.csv").write_text(f"{header},split\n" + "".join(labelled))

    shutil.rmtree(home / "run")
    label(0)
    caem(*train_flags(home))
    (home / "run/metrics.json").unlink()
    label(1)
    assert "the split of each video in data.annotations" in caem(*train_flags(home), status=2).err


def test_features_that_changed_in_place_get_a_note(caem, home):
    assert "have changed" not in caem("evaluate", f"--model={home / 'run'}").out
    write_hdf5(home / "features.h5", {f"v{n}": -random_rows(20, 6, n) for n in range(10)})
    assert "The features in features.h5 have changed" in caem("evaluate", f"--model={home / 'run'}").out


def test_a_model_no_better_than_a_blind_window_gets_a_warning(home):
    metrics = read_json(home / "run/metrics.json")
    assert metrics["baselines"]["best fixed window"]["splits"]["val"]["R@1,IoU=0.5"] == 100
    assert "no better on val than a fixed window" in metrics["notes"][-1]


def test_checkpoints_know_their_run_without_config_json(caem, home):
    before = contents(home / "run/predictions")
    (home / "run/config.json").unlink()
    assert "seed (0 there, 1 here)" in caem(*train_flags(home, {"seed": 1}), status=2).err
    caem(*train_flags(home))
    assert (home / "run/config.json").exists() and contents(home / "run/predictions") == before


def test_a_finished_run_rebuilds_its_lost_model(caem, home):
    before = contents(home / "run/model")
    shutil.rmtree(home / "run/model")
    assert "Run its train command again" in caem("evaluate", f"--model={home / 'run'}", status=2).err
    assert "rebuilt" in caem(*train_flags(home)).err and contents(home / "run/model") == before
    shutil.rmtree(home / "run/model"), shutil.rmtree(home / "run/checkpoints")
    assert "so are its checkpoints" in caem(*train_flags(home), status=2).err


def half_zeroed(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3].ljust(len(content), b"\0"))


def with_nan(path):
    weights = load_file(path)
    weights["head/boundary/bias"][0] = np.nan
    save_file(weights, path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damage", [half_zeroed, with_nan])
def test_damaged_weights_are_refused(tmp_path, version, damage):
    folder = shutil.copytree(FIXTURES / f"format_{version}" / "model", tmp_path / "model")
    damage(folder / "weights.safetensors")
    with pytest.raises(CaemError, match="is damaged"):
        Grounder.load(folder)


@pytest.mark.parametrize("name", ["features", "sizes", "config", "origin", "scores", "checksums"])
def test_a_null_in_the_description_is_damage(home, name):
    (home / "run/model/model.json").write_text(json.dumps(read_json(home / "run/model/model.json") | {name: None}))
    with pytest.raises(CaemError, match="damaged or incomplete"):
        read_saved_model(home / "run")


def test_swapped_words_are_damage(home):
    edit(home / "run/model/words.json", '"a", "person"', '"person", "a"')
    with pytest.raises(CaemError, match=r"words\.json is damaged"):
        read_saved_model(home / "run")


def test_a_log_with_broken_lines_is_read(home):
    rows = RunFolder(home / "run").log()
    with (home / "run/log.jsonl").open("ab") as file:
        file.write(b'\xff\xfe\n7\n{"step": 1')
    assert RunFolder(home / "run").log() == rows != []


def test_marks_leave_words_known_in_new_models_only(home, recwarn):
    assert tokenise_plainly("he sits: 'down' [man’s] 3*") == ["he", "sits", "down", "man's", "3"]
    assert (
        tokenise("he sits: 'down'") == ["he", "sits:", "'down'"]
        and load_config("demo:release").data.tokeniser == "release"
    )
    new, rows = Grounder.load(home / "run"), random_rows(20, 6)
    assert new.ground(rows, "a person: 'sits'", 10) == new.ground(rows, "a person sits", 10) and not recwarn
    with pytest.warns(UserWarning, match="person:, 'sits'"):
        Grounder.load(FIXTURES / "format_1/model").ground(
            np.load(FIXTURES / "format_1/features/v0.npy"), "a person: 'sits'", 10
        )


@pytest.mark.parametrize(
    ("name", "now", "formerly"),
    [
        ("ood1", "ood1", None),
        ("test_ood1", "test_ood1", "test"),
        ("charades_test_ood_2", "test_ood_2", "test_ood"),
        ("anet_test_iid", "test_iid", "test_iid"),
        ("charades_sta_test", "test", "test"),
        ("novel_word", "novel_word", "novel_word"),
        ("val_2", "test", "test"),
        ("highlight_val_release", "val", "val"),
        ("food", None, None),
    ],
)
def test_split_names_are_open(name, now, formerly):
    assert (splits.split_named(name, open_names=True), splits.split_named(name)) == (now, formerly)


def test_test_reaches_a_lone_split_and_a_stored_run_keeps_its_names(caem, home, write, tmp_path):
    for name in ("test_ood1", "ood2"):
        write(f"labels/{name}.csv", (home / "moments.csv").read_text())
    command = ["evaluate", f"--model={home / 'run'}", f"--config.data.annotations={tmp_path / 'labels'}", "--json"]
    assert list(json.loads(caem(*command).out)["splits"]) == ["ood2", "test_ood1"]
    assert list(json.loads(caem(*command, "--split=test").out)["splits"]) == ["test_ood1"]
    data = {"data.annotations": tmp_path / "labels", "data.features": home / "features.h5"}
    resumed = RunFolder(files.Path(FIXTURES / "format_1/run")).with_its_former_values(read_settings("custom", data))
    assert list(load_corpus(resumed.data).splits) == ["test"] and resumed.text.tokeniser == "release"


def test_dcms_shift_moves_the_labels_with_the_footage(caem, home):
    result = json.loads(caem("evaluate", f"--model={home / 'run'}", "--shift=30", "--json").out)
    # The moments, 1 to 4 s and 2 to 7 s of 10, now lie in the last quarter of 40 s.
    assert result["baselines"]["whole video"]["splits"]["test"]["mIoU"] == pytest.approx(100 * (3 + 5) / 2 / 40)
    assert result["shift"] == 30 and result["baselines"]["best fixed window"]["splits"]["test"]["mIoU"] == 0


def test_folds_part_the_videos_and_fewer_labels_are_a_part_of_more(tmp_path):
    def corpus(**changes):
        return load_corpus(
            read_settings("custom", data | {f"data.{key}": value for key, value in changes.items()}).data
        ).splits

    data = own_data(tmp_path)
    usual, folds = corpus(), [corpus(folds=3, fold=n) for n in range(3)]
    assert sorted(q for fold in folds for q in fold["val"]) == sorted(usual["train"] + usual["val"])
    assert all(
        list(fold) == ["train", "val"] and not {q.video for q in fold["train"]} & {q.video for q in fold["val"]}
        for fold in folds
    )
    assert corpus(train_queries=3)["train"] == corpus(train_queries=8)["train"][:3]
