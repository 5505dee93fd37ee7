"""Training and answering on made-up footage: long videos with short and long moments, cuts, and absent moments."""

import dataclasses
import hashlib

import numpy as np
import pytest
from helpers import FIXTURES, json_lines, random_rows, read_lines, untrained_model, write_hdf5

import caem_jax
from caem_jax import EncodedSentences, Grounder, SentenceEncoder
from caem_jax.batch import Footage, Sampling
from caem_jax.data import footage
from caem_jax.inference.windows import Windowing
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import read_saved_model

EVENTS, WIDTH = ("car", "bike", "rain", "elephant"), 16
LENGTHS = {"car": 5, "bike": 5, "rain": 119}


class Axes(SentenceEncoder):
    """Each event has an axis of its own, and every sentence also lies along the last one."""

    def encode(self, sentences):
        vectors = np.array([[name in text for name in EVENTS] + [0] * 11 + [2] for text in sentences], np.float32)
        return EncodedSentences(vectors[:, None], np.ones((len(vectors), 1), bool), vectors)


def showing(events, seconds, seed=0, place=4):
    """Each event is a name, a start and a strength."""
    rows = 0.02 * random_rows(seconds, WIDTH, seed) + np.eye(WIDTH, dtype=np.float32)[place]
    for name, start, strength in events:
        rows[start : start + LENGTHS[name], EVENTS.index(name)] += strength
    return rows


def overlap(moment, start, end):
    return caem_jax.span_iou(np.array(moment[:2]), np.array([start, end]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("long"), np.random.default_rng(0)
    videos, lines = {}, []
    for number in range(16):
        events = [
            (name, int(200 * slot + random.integers(80)), 0.5)
            for name, slot in zip(LENGTHS, random.permutation(3), strict=True)
        ]
        videos[f"v{number}"] = showing(events, 600, number)
        lines += [
            {"vid": f"v{number}", "query": name, "duration": 600, "relevant_windows": [[start, start + LENGTHS[name]]]}
            for name, start, _ in events
        ]
    (folder / "labels.jsonl").write_text(json_lines(*lines))
    data = {"data.annotations": folder / "labels.jsonl", "data.features": write_hdf5(folder / "rows.h5", videos)}
    quick = {"train.batch_size": 8, "train.epochs": 4, "model.hidden": 8, "data.test_fraction": 0.25}
    config = caem_jax.load_config("custom:small,aligned", data | quick | {"data.text_encoder": Axes})
    return caem_jax.train(config, folder / "run")


@pytest.fixture(scope="module")
def grounder(run):
    return Grounder.load(run.folder, overrides={"data.text_encoder": Axes})


def test_short_and_long_moments_are_found_whole_in_long_videos(run, grounder):
    assert run.scores["test"]["R@1,IoU=0.5"] == 100
    video = grounder.encode(showing([("car", 2500, 0.5), ("rain", 1234, 0.5)], 3600, seed=99), 3600)
    assert overlap(grounder.ground(video, "car")[0], 2500, 2505) > 0.6
    assert overlap(grounder.ground(video, "rain")[0], 1234, 1353) > 0.75


@pytest.mark.parametrize("starts", [(3, 20, 38), (30, 300, 310)])
def test_every_repeat_ranks_above_footage_without_the_moment(grounder, starts):
    cars = showing([("car", start, strength) for start, strength in zip(starts, (0.6, 0.4, 0.35), strict=True)], 400)
    videos = [grounder.encode(rows, 400) for rows in (cars, showing([("bike", 100, 0.5)], 400, seed=1))]
    found, others = grounder.ground_across(videos, "car", top_k=10)
    above = [moment for moment in found if moment.score > others[0].score]
    assert all(any(overlap(moment, start, start + 5) > 0.5 for moment in above) for start in starts)


def test_presence_tells_whether_the_moment_is_there(grounder):
    video = grounder.encode(showing([("car", 700, 0.5)], 900, seed=99), 900)
    assert grounder.presence(video, "car") > 0.8
    assert grounder.presence(video, "bike") < 0.3 and grounder.presence(video, "elephant") < 0.3


def test_noise_in_front_only_moves_the_answer(grounder):
    rows = showing([("car", 10, 0.5)], 30, seed=99)
    alone = np.array(grounder.ground(rows, "car", 30))
    shifted = grounder.ground(np.concatenate([random_rows(10, WIDTH), rows]), "car", 40)
    np.testing.assert_allclose(shifted, alone + np.array([10, 10, 0]), atol=1e-4)


def test_evaluation_answers_as_the_grounder_does(run, grounder):
    from caem_jax.readers.features import Features

    with Features([grounder.saved.settings.data.features]) as features:
        for line in read_lines(run.folder / "predictions/test.jsonl")[:3]:
            video = grounder.encode(features.read(line["vid"]), 600)
            assert len(line["pred_relevant_windows"]) == 10
            assert line["pred_relevant_windows"][0] == pytest.approx(grounder.ground(video, line["query"])[0], abs=1e-3)
            assert line["presence"] == pytest.approx(grounder.presence(video, line["query"]), abs=1e-4)


def test_windows_part_at_cuts_and_leave_long_spans_to_larger_ones():
    rows = np.concatenate([showing([], 80), random_rows(2, WIDTH), showing([], 20, place=5)])
    windowing = Windowing(Sampling("clips", 30), False, Footage(longest_moment=30, window=40, cut=0.2), None)
    layout = windowing.layout(rows, 102)
    np.testing.assert_allclose(layout.windows, [[0, 40], [20, 60], [40, 80], [0, 80], [82, 102]])
    np.testing.assert_allclose(layout.limits, [[0, 0.95, 0], [0.05, 0.95, 0], [0.05, 1, 0], [0, 1, 1 / 6], [0, 1, 0]])


def test_footage_that_soon_returns_is_no_cut():
    rows = np.eye(2, dtype=np.float32)[[0] * 10 + [1] * 5 + [0] * 10 + [1] * 20]
    assert np.flatnonzero(footage.jumps(rows[:25]) > 0.5).tolist() == []
    assert np.flatnonzero(footage.jumps(rows[15:]) > 0.5).tolist() == [9]


def test_labels_that_span_cuts_teach_that_those_are_no_walls():
    edited = np.repeat(np.eye(WIDTH, dtype=np.float32)[:6], 10, axis=0)
    measured = footage.measure([Query(0, "v", "x", 60, ((10, 30),))], lambda _: edited, tokens=8)
    assert measured == Footage(20, 0.4, 20, window=60, cut=1.25)


def test_a_model_that_saw_whole_videos_takes_windows_only_beyond_its_longest():
    saved = untrained_model()
    grounder = Grounder(dataclasses.replace(saved, features=saved.features | {"longest_video": 40}))
    assert grounder.encode(random_rows(40), 40).windows.tolist() == [[0, 40]]
    assert grounder.encode(random_rows(80), 80).windows.tolist() == [[0, 40], [20, 60], [40, 80]]


def test_a_stored_aligned_model_keeps_the_sentences_and_constants_of_its_release():
    """If a default is to change, give its key `formerly`."""
    settings = read_saved_model(FIXTURES / "format_2" / "aligned_model").settings
    assert hashlib.sha256(settings.text.generic_sentences.encode()).hexdigest()[:8] == "3b84e03a"
    assert settings.text.generic_part == "whole"
    assert [settings.model.backbone.values[name] for name in ("change_share", "temperature")] == [0.5, 0.78]
