import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import random_rows, read_json, untrained_model, write_hdf5

from caem_jax import CaemError, Grounder
from caem_jax.inference.ranking import merge_windows
from caem_jax.inference.windows import ANY_SPAN, WindowLayout
from caem_jax.storage.model_folder import read_saved_model, save_model

ROWS = random_rows(40)


@pytest.fixture(scope="module")
def grounder():
    return Grounder(untrained_model())


@pytest.fixture
def folder(grounder, tmp_path):
    save_model(grounder.saved, tmp_path / "model")
    return tmp_path / "model"


def test_an_encoded_video_answers_as_its_features_do(grounder):
    video, queries = grounder.encode(ROWS, 40), [f"w{n % 10} w1" for n in range(20)]
    singly = [grounder.ground(ROWS, query, duration=40, top_k=3) for query in queries]
    np.testing.assert_allclose(grounder.ground_many(video, queries, top_k=3), singly, atol=1e-4)


def test_query_lengths_share_compiled_programs(caplog):
    grounder = Grounder(untrained_model())
    grounder.ground(ROWS, "w1", duration=1)
    with jax.log_compiles():
        for words in range(2, 13):
            grounder.ground(random_rows(words), "w1 " * words, duration=words, top_k=words)
        assert "Compiling" not in caplog.text
        grounder.ground(ROWS, "w1 " * 13, duration=1)
    assert "Compiling" in caplog.text


def test_unknown_empty_and_overlong_queries(grounder):
    with pytest.warns(UserWarning, match="zzqx, qqq"):
        assert grounder.ground(ROWS, "zzqx qqq", 40)
    with pytest.raises(CaemError, match="no words"):
        grounder.ground(ROWS, " ?", 40)
    with pytest.warns(UserWarning, match="200 words was cut"):
        assert grounder.ground(ROWS, "w1 " * 200, 40) == grounder.ground(ROWS, "w1 " * 32, 40)


def test_windows_cover_a_long_video(grounder):
    rows = random_rows(3600)
    video = grounder.encode(rows, 3600, window=40)
    assert video.windows[[0, 1, -1]].tolist() == [[0, 40], [20, 60], [3560, 3600]]
    best = grounder.ground(video, "w1")[0]
    around = (window for window in video.windows.round().astype(int) if window[0] < best.end and best.start < window[1])
    alone = [(a + m.start, a + m.end) for a, b in around for m in grounder.ground(rows[a:b], "w1", 40, top_k=10)]
    assert best[:2] in [pytest.approx(span, abs=1e-3) for span in alone]


def test_windows_that_could_see_a_span_share_in_its_score():
    """Both windows find 12 to 16 s. Only the first finds 17 to 20 s, and 0 to 5 s, which the second cannot see."""
    tops = np.array([[[0.85, 1, 0.9], [0.6, 0.8, 0.8], [0, 0.25, 0.3]], [[0.1, 0.3, 0.8], *[[np.nan] * 3] * 2]])
    layout = WindowLayout(np.array([[0, 20], [10, 30]]), np.array([[0.0, 20], [10, 30]]), np.array([ANY_SPAN] * 2))
    found = merge_windows(tops, np.array([1, 0.5]), layout, nms=0.5, top_k=5)
    np.testing.assert_allclose(found, [[12, 16, 0.6 + 0.2 * 0.2], [17, 20, 0.45 + 0.2 * 0.45], [0, 5, 0.3]])


def test_predict_takes_one_query_or_a_file_and_plots(caem, grounder, folder, write, tmp_path):
    features = write_hdf5(tmp_path / "f.h5", {"a": ROWS, "b": -ROWS})
    command = ["predict", f"--model={folder}", f"--features={features}", "--duration=40", "--top_k=2", "--json"]
    assert "--video_id" in caem(*command, "--query=w1", status=2).err
    expected = [moment._asdict() for moment in grounder.ground(ROWS, "w1", 40, 2)]
    assert json.loads(caem(*command, "--query=w1", "--video_id=a").out) == expected
    queries = write("queries.txt", "w1\n$\\frac{ w2 $\n")
    output = caem(*command, f"--queries={queries}", "--video_id=a", f"--plot={tmp_path / 'p.png'}")
    assert json.loads(output.out)[0]["moments"][0] == pytest.approx(expected[0], abs=1e-4) and "no vector" in output.err
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    caem(*command, "--query=w1 caf\udce9", "--video_id=a", f"--plot={tmp_path / 'latin.png'}")  # a Latin-1 terminal
    assert (tmp_path / "latin.png").read_bytes().startswith(b"\x89PNG")


def test_wrong_features_are_refused(caem, folder, tmp_path):
    np.save(tmp_path / "narrow.npy", random_rows(5, 6))
    command = ["predict", f"--model={folder}", "--query=w1"]
    assert (
        "narrow.npy: 6 wide, but the model needs 32"
        in caem(*command, f"--features={tmp_path / 'narrow.npy'}", "--duration=5", status=2).err
    )
    assert "`caem extract` did not make" in caem(*command, "--video=a.mp4", status=2).err


def edit_description(folder, change):
    change(description := read_json(folder / "model.json"))
    (folder / "model.json").write_text(json.dumps(description))


def test_a_model_without_a_newer_config_key_answers_as_before(grounder, folder):
    edit_description(folder, lambda description: description["config"]["model"].pop("positions"))
    assert Grounder.load(folder).ground(ROWS, "w1", 40) == grounder.ground(ROWS, "w1", 40)


def test_newer_and_damaged_model_folders_are_refused(folder):
    (folder / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(CaemError, match=r"weights\.safetensors is damaged"):
        Grounder.load(folder)
    edit_description(folder, lambda description: description.update(format_version=99))
    with pytest.raises(CaemError, match=r"format 99.*Upgrade"):
        Grounder.load(folder)


def test_saving_keeps_transposed_arrays_and_other_peoples_files(grounder, folder, write, tmp_path):
    save_model(dataclasses.replace(grounder.saved, weights={"k": ROWS.T}), folder)
    np.testing.assert_array_equal(read_saved_model(folder).weights["k"], ROWS.T)
    thesis = write("papers/thesis.tex", "mine")
    with pytest.raises(CaemError, match="other than a model"):
        save_model(grounder.saved, thesis.parent)
    assert thesis.read_text() == "mine"
