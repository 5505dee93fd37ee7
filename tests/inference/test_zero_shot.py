"""Zero-shot, `:aligned` and the ways to read whole sentences, on made-up features that share a space with the text."""

import json
import shutil

import numpy as np
import pytest
from helpers import flags, random_rows, read_json, read_lines, write_hdf5

import caem_jax
from caem_jax import CaemError, EncodedSentences, Grounder, SentenceEncoder, ZeroShot
from caem_jax.config.loading import read_settings
from caem_jax.encoders.queries import Directions

EVENTS, WIDTH = ("red", "green", "blue"), 8
QUICK = {"train.epochs": 2, "train.batch_size": 8, "model.hidden": 8, "data.test_fraction": 0.25}


class Axes(SentenceEncoder):
    """Each event has an axis of its own, and every sentence also lies along the last one."""

    def encode(self, sentences):
        vectors = np.array([[name in text for name in EVENTS] + [0] * 4 + [2] for text in sentences], np.float32)
        return EncodedSentences(vectors[:, None], np.ones((len(vectors), 1), bool), vectors)


def showing(events, seconds=32, seed=0, looks=None):
    """The first three rows of `looks` are the events', and the fourth is the background."""
    looks = np.eye(WIDTH) if looks is None else looks
    rows = 0.005 * random_rows(seconds, looks.shape[1], seed) + looks[3]
    for name, (start, end) in events.items():
        rows[start:end] += 0.5 * looks[EVENTS.index(name)]
    return rows


def hits(moment, *truth):
    return caem_jax.span_iou(np.array(moment[:2]), np.array(truth)) > 0.7


def write_data(folder, looks=None):
    """Twenty videos, each with all three events in another order."""
    folder.mkdir(exist_ok=True)
    videos, lines = {}, ["qid,video,start,end,query,duration"]
    for number in range(20):
        events = {EVENTS[(number + slot) % 3]: (2 + 10 * slot, 10 + 10 * slot) for slot in range(3)}
        videos[f"v{number}"] = showing(events, seed=number, looks=looks)
        lines += [f"{number}{name},v{number},{start},{end},{name},32" for name, (start, end) in events.items()]
    (folder / "moments.csv").write_text("\n".join(lines))
    return {"data.annotations": folder / "moments.csv", "data.features": write_hdf5(folder / "rows.h5", videos)}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    pytest.importorskip("tokenizers")
    from tiny_encoders import write_clip_with_colours_apart

    return write_clip_with_colours_apart(tmp_path_factory.mktemp("encoder") / "clip")


@pytest.fixture(scope="module")
def data(tmp_path_factory, encoder):
    from caem_jax.encoders.loading import load_text_encoder

    directions = Directions(load_text_encoder(str(encoder))).encode(EVENTS).sentence
    rows = np.vstack([np.linalg.pinv(directions).T, np.linalg.svd(directions)[2][-1]])
    return write_data(tmp_path_factory.mktemp("data"), rows / np.linalg.norm(rows, axis=1, keepdims=True))


@pytest.fixture(scope="module")
def run(tmp_path_factory, data, encoder):
    config = caem_jax.load_config("custom:small,aligned", QUICK | data | {"data.text_encoder": encoder})
    return caem_jax.train(config, tmp_path_factory.mktemp("aligned") / "run")


@pytest.mark.parametrize(("part", "expected"), [("own", [0, 1]), ("whole", [-0.4472, 0.8944])])
def test_a_direction_is_without_its_generic_part(part, expected):
    class Table(SentenceEncoder):
        def encode(self, sentences):
            vectors = np.array([{"something": [2.0, 0.0], "a car": [3.0, 4.0]}[each] for each in sentences])
            return EncodedSentences(vectors[:, None], np.ones((len(vectors), 1), bool), vectors)

    assert Directions(Table(), ["something"], part).encode(["a car"]).sentence[0] == pytest.approx(expected, abs=1e-4)


def test_each_query_finds_its_own_event():
    rows = showing({"red": (2, 10), "blue": (21, 29)})
    red, blue = ZeroShot(Axes()).ground_many(rows, ["red", "it is blue"], 32)
    assert hits(red[0], 2, 10) and hits(blue[0], 21, 29)
    assert len(red) == 5 and 1 >= red[0].score > red[1].score
    assert ZeroShot(Axes()).ground(rows, "red", 32) == red


def test_every_match_comes_before_other_readings_of_the_best():
    class Measured(Axes):
        match_level = 0.1

    rows = showing({"red": (2, 10)})
    rows[20:26, 0] += 0.25
    matches = [moment for moment in ZeroShot(Measured()).ground(rows, "red", 32) if moment.score >= 0.5]
    assert len(matches) == 2 and hits(matches[0], 2, 10) and hits(matches[1], 20, 26)


def test_it_compares_videos_and_rates_clips_as_a_model_does():
    zero_shot = ZeroShot(Axes())
    blue, red = (zero_shot.encode(showing({name: (4, 12)}), 32) for name in ("blue", "red"))
    (wrong,), (right,) = zero_shot.ground_across([blue, red], "red", top_k=1)
    assert hits(right, 4, 12) and right.score > 0.9 and wrong.score < 0.7
    saliency = zero_shot.saliency(red, "red")
    assert len(saliency) == 16 and sorted(saliency.argsort()[-4:]) == [2, 3, 4, 5]
    with pytest.raises(CaemError, match="encode_file"):
        zero_shot.ground("a.mp4", "red")


def test_a_short_event_is_found_in_a_video_of_three_hours():
    rows = showing({"red": (7_000, 7_008), "blue": (90, 98)}, seconds=10_800)
    assert hits(ZeroShot(Axes()).ground(rows, "red", 10_800)[0], 7_000, 7_008)


@pytest.mark.parametrize(("seconds", "expected"), [(4, 4), (12, 12)])
def test_without_evidence_the_answer_has_about_the_assumed_length(seconds, expected):
    start, end, _ = ZeroShot(Axes(), moment_seconds=seconds).ground(np.ones((32, WIDTH)), "red", 32)[0]
    assert 0.75 * expected <= end - start <= 1.5 * expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((np.ones((4, 9)), "red", 4), "9 wide, but the sentences of Axes are 8 wide"),
        ((np.ones((4, 8)), " ?", 4), "has no words"),
        ((np.ones((4, 8)), "red"), "duration must be"),
    ],
)
def test_bad_requests_are_refused(given, message):
    with pytest.raises(CaemError, match=message):
        ZeroShot(Axes()).ground(*given)


def test_presence_tells_a_video_with_the_event_from_one_without():
    class Measured(Axes):
        match_level = 0.1

    rows, zero_shot = showing({"red": (2, 10)}), ZeroShot(Measured())
    assert zero_shot.presence(rows, "red", 32) > 0.9 and zero_shot.presence(rows, "blue", 32) < 0.1
    assert zero_shot.presence(zero_shot.encode(rows, 32), "red") == zero_shot.ground(rows, "red", 32)[0].score
    assert zero_shot.has_level and not ZeroShot(Axes()).has_level


@pytest.mark.usefixtures("blank_figures")
def test_a_run_has_zero_shot_as_a_baseline(caem, run, data, encoder, tmp_path):
    command = ["evaluate", "--zero_shot", "--config=custom", *flags(data), f"--config.data.text_encoder={encoder}"]
    alone = json.loads(caem(*command, "--json", f"--output={tmp_path}").out)
    assert alone["splits"]["all"]["R@1,IoU=0.5"] == 100 and len(read_lines(tmp_path / "predictions/all.jsonl")) == 60
    for line in read_lines(tmp_path / "predictions/all.jsonl"):
        assert 0.5 < line["presence"] == pytest.approx(line["pred_relevant_windows"][0][2], abs=1e-3)
    assert run.metrics["zero_shot"]["val"]["R@1,IoU=0.7"] == 100
    assert "zero-shot" in repr(run) and "zero-shot" in caem("report", run.folder, f"--output={tmp_path / 'r'}").out
    assert "10 s of noise" in caem(*command, "--shift=10").out


def test_a_model_answers_new_queries_and_its_encoder_may_move(run, data, encoder, tmp_path):
    import h5py

    with h5py.File(data["data.features"]) as file:
        rows = file["v0"][()]
    moved = {"data.text_encoder": shutil.copytree(encoder, tmp_path / "moved")}
    assert hits(Grounder.load(run.folder, overrides=moved).ground(rows, "green", 32)[0], 12, 20)
    with pytest.warns(UserWarning, match="longer than the text encoder reads"):
        Grounder.load(run.folder).ground(rows, "red " * 90, 32)
    config = caem_jax.load_config("custom:small,aligned", QUICK | data | moved)
    assert caem_jax.train(config, run.folder).scores == run.scores

    from tiny_encoders import write_encoder

    other = {"data.text_encoder": write_encoder(tmp_path / "other", "clip", seed=1)}
    with pytest.raises(CaemError, match="has changed since training"):
        Grounder.load(run.folder, overrides=other).ground(rows, "red", 32)
    with pytest.raises(CaemError, match=r"data\.text_encoder"):
        caem_jax.train(caem_jax.load_config("custom:small,aligned", QUICK | data | other), run.folder)


def test_a_model_of_word_vectors_takes_no_encoder(tiny_run, encoder):
    with pytest.raises(CaemError, match="fixed by training"):
        Grounder.load(tiny_run, overrides={"data.text_encoder": encoder})


def test_predict_needs_no_model(caem, data, encoder):
    command = ["predict", f"--features={data['data.features']}", "--video_id=v0", "--duration=32", "--query=blue"]
    assert "--encoder" in caem(*command, status=2).err
    assert hits([*json.loads(caem(*command, f"--encoder={encoder}", "--json").out)[0].values()], 22, 30)


def test_predict_takes_a_video_file_without_a_model(caem, tmp_path):
    pytest.importorskip("av", reason="needs the video extra")
    from made_up_videos import write_colour_encoder, write_scenes

    video = write_scenes(tmp_path / "a.mp4", [("grey", 9), ("red", 7), ("green", 8), ("blue", 8)])
    command = ["predict", f"--video={video}", f"--encoder={write_colour_encoder(tmp_path / 'colours')}", "--query=red"]
    assert hits([*json.loads(caem(*command, "--json").out)[0].values()], 9, 16)
    assert "Nothing matches" not in caem(*command).err
    write_scenes(video, [("grey", 9), ("green", 8)])
    assert "Nothing matches 'red' well" in caem(*command).err


def test_features_of_another_space_are_refused_or_named(caem, encoder, data, tmp_path):
    train = ["train", "--config=custom:small,aligned", f"--workdir={tmp_path / 'run'}"]
    narrow, named = flags(write_data(tmp_path / "narrow")), f"--config.data.text_encoder={encoder}"
    assert "cannot be compared" in caem(*train, *narrow, named, status=2).err
    assert "--config.data.text_encoder=" in caem(*train, *narrow, status=2).err
    assert not (tmp_path / "run").exists()

    noise = write_hdf5(tmp_path / "noise.h5", {f"v{n}": random_rows(32, 6, n) for n in range(20)})
    (tmp_path / "splits").mkdir()
    shutil.copy(data["data.annotations"], tmp_path / "splits/train.csv")
    command = ["evaluate", "--zero_shot", "--config=custom", named, f"--config.data.annotations={tmp_path / 'splits'}"]
    assert "their spaces differ" in caem(*command, f"--config.data.features={noise}").err
    assert "spaces" not in caem(*command, f"--config.data.features={data['data.features']}").err


@pytest.fixture
def text_features(tmp_path):
    (folder := tmp_path / "text").mkdir()
    for number in range(20):
        for axis, name in enumerate(EVENTS):
            tokens = random_rows(2 + axis, WIDTH, axis)
            np.savez(folder / f"qid{number}{name}.npz", last_hidden_state=tokens, pooler_output=np.eye(WIDTH)[axis])
    return write_data(tmp_path / "data") | {"data.text_features": folder}


def test_text_features_serve_training_and_evaluation(caem, text_features, tmp_path):
    caem("train", "--config=custom:small,aligned", *flags(QUICK | text_features), f"--workdir={tmp_path / 'run'}")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["splits"]["test"]["R@1,IoU=0.7"] == metrics["zero_shot"]["test"]["R@1,IoU=0.7"] == 100
    assert caem_jax.evaluate(tmp_path / "run").scores["test"] == metrics["splits"]["test"]
    with pytest.raises(CaemError, match="has no encoder for new ones"):
        Grounder.load(tmp_path / "run").ground(showing({}), "red", 32)


def test_text_features_keep_their_tokens_for_other_backbones(text_features):
    from caem_jax.training.data import TrainingData

    sentences = TrainingData(read_settings("custom:small", text_features)).text.sentences(["blue"])
    assert sentences.lengths.tolist() == [5]
    stored = np.vstack([np.eye(WIDTH)[2], random_rows(4, WIDTH, 2)])
    np.testing.assert_allclose(sentences.table.vectors[1:], stored / np.linalg.norm(stored, axis=1)[:, None], atol=1e-6)


def test_a_query_without_text_features_is_named(caem, text_features):
    (text_features["data.text_features"] / "qid0red.npz").unlink()
    command = ["evaluate", "--zero_shot", "--config=custom", *flags(text_features)]
    assert json.loads(caem(*command, "--json").out)["splits"]["all"]["n"] == 60  # Another query has that sentence.
    for path in text_features["data.text_features"].glob("*red.npz"):
        path.unlink()
    assert "no text features for 20 of 60 queries, with the ids 0red" in caem(*command, status=2).err


def test_cross_validation_scores_every_query_once_and_no_test_split(caem, text_features, tmp_path):
    command = ["sweep", "--config=custom:small,aligned", *flags(QUICK | text_features), f"--workdir={tmp_path / 'cv'}"]
    table = caem(*command, "--folds=2", "--seeds=0").out
    runs = sorted((tmp_path / "cv").glob("*/*/seed_0"))
    first, second = ({line["qid"] for line in read_lines(run / "predictions/val.jsonl")} for run in runs)
    assert not first & second and len(first | second) == 45 and not list(tmp_path.rglob("test.jsonl"))
    assert table.splitlines()[1].split()[:4] == ["custom:small,aligned", "45", "1", "100.0"]


def test_its_saliency_is_its_curve_and_it_says_that_it_has_no_level(caem, data, encoder, write, tmp_path):
    rated = {"relevant_clip_ids": [1, 2, 3, 4], "saliency_scores": [[4]] * 4}
    lines = [
        {"qid": 0, "vid": "v0", "query": "red", "duration": 32, "relevant_windows": [[2, 10]]} | rated,
        {"qid": 1, "vid": "v0", "query": "a door opens", "duration": 32, "relevant_windows": []},
    ]
    labels = write("rated.jsonl", "\n".join(map(json.dumps, lines)))
    where = flags(data | {"data.annotations": labels, "data.text_encoder": encoder})
    found = json.loads(
        caem("evaluate", "--zero_shot", "--config=custom", *where, f"--output={tmp_path / 'out'}", "--json").out
    )
    saliency = np.array(read_lines(tmp_path / "out/predictions/all.jsonl")[0]["pred_saliency_scores"])
    assert len(saliency) == 16 and sorted(saliency.argsort()[-4:]) == [1, 2, 3, 4]
    assert found["splits"]["all"]["highlight mAP,very good"] == 100
    assert any("No level of a match is known" in note for note in found["notes"])
