import itertools
import shutil
import types

import numpy as np
import pytest
from helpers import FIXTURES, read_json
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_sound
from tiny_encoders import write_encoder

from caem_jax import CaemError
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.profiling.speech_speed import word_errors
from caem_jax.search.media.sound import samples_by_track
from caem_jax.search.speech import transcriber
from caem_jax.search.speech.transcriber import SAMPLE_RATE, Transcriber
from caem_jax.search.speech.whisper import model_folder
from caem_jax.video.subtitles import read_file

CLIPS = FIXTURES / "speech"
TINY = "openai/whisper-tiny"


def sound_of(name, seconds=30):
    (track,) = samples_by_track(CLIPS / f"{name}.webm", SAMPLE_RATE)
    return np.concatenate(list(track), axis=1)[0, : round(seconds * SAMPLE_RATE)].clip(-1, 1)


def tune(seconds):
    times = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    notes = np.random.RandomState(0).choice([0, 2, 4, 7, 9, 12], 2 * seconds)
    pitch = 220 * 2 ** (np.repeat(notes, SAMPLE_RATE // 2) / 12)
    return sum(np.sin(2 * np.pi * pitch * n * times) / n for n in (1, 2, 3)) * np.exp(-5 * (times % 0.5)) / 5


def cues_of(model, file, start=0.0):
    return [cue for heard in model.transcribe(file, start) for cue in heard.cues]


def text_of(cues):
    return " ".join(cue.text for cue in cues)


@pytest.fixture(scope="module")
def tiny():
    try:
        return Transcriber(TINY)
    except CaemError as error:
        if not str(error).startswith("Could not download"):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.mark.slow
def test_the_converted_model_writes_the_words_of_transformers(tiny):
    tokens = read_json(CLIPS / "recorded.json")["lecture"]["tokens"]
    recorded = tiny._model.hf_tokenizer.decode([token for token in tokens if token < 50257])
    cues = [cue for cue in cues_of(tiny, CLIPS / "lecture.webm") if cue.start < 28]
    assert word_errors(recorded, text_of(cues)) <= 2  # of 82 words, since it multiplies in 8 bits


@pytest.mark.slow
def test_a_long_clip_is_written_down_on_time_and_resumes_exactly(tiny, monkeypatch):
    monkeypatch.setattr(tiny, "_stretch", 40)
    first, last = tiny.transcribe(CLIPS / "recipe.webm")
    said = read_file(CLIPS / "recipe.srt")
    assert word_errors(text_of(said), text_of(first.cues + last.cues)) <= 10  # of 112 words
    assert first.cues[-1].end <= first.reached <= last.cues[0].start
    assert last.cues[-1].end == pytest.approx(said[-1].end, abs=1) and last.reached == pytest.approx(44.92, abs=0.02)
    assert list(tiny.transcribe(CLIPS / "recipe.webm", first.reached)) == [last]


@pytest.mark.slow
def test_music_and_silence_give_no_text_and_each_language_is_heard_at_its_time(tiny, tmp_path):
    silence = np.zeros(3 * SAMPLE_RATE)
    sound = np.concatenate([tune(21), silence, sound_of("lecture", 4.2), silence, sound_of("german"), tune(9)])
    english, german, *rest = cues_of(tiny, write_sound(tmp_path / "show.wav", sound[None]))
    assert "Good morning" in english.text  # The detector wakes a second late here.
    assert english[:2] == pytest.approx((24, 28.2), abs=1.3)
    assert "Morgen" in german.text and german.start == pytest.approx(31.2, abs=0.6)
    assert [german, *rest][-1].end < len(sound) / SAMPLE_RATE - 8.5


@pytest.mark.slow
def test_speech_is_heard_once_on_any_track_and_out_of_phase(tiny, tmp_path):
    voice = sound_of("lecture", 4.2)
    file = write_sound(tmp_path / "stream.mka", tune(5)[None], np.stack([voice, -voice]), voice[None])
    assert word_errors("Good morning and welcome to the third lecture on rivers", text_of(cues_of(tiny, file))) <= 1


@pytest.mark.slow
def test_a_converted_folder_serves_and_a_given_language_overrides_detection(tiny, tmp_path):
    folder = shutil.copytree(model_folder(TINY), tmp_path / "converted")
    for language in ("de", "fr"):  # What it makes of a wrong language varies, and may be nothing.
        heard = text_of(cues_of(Transcriber(str(folder), language), CLIPS / "german.webm"))
        assert ("Guten Morgen" in heard) == (language == "de")
    (folder / "model.bin").write_bytes(b"damaged")
    with pytest.raises(CaemError, match="converted is damaged"):
        Transcriber(str(folder))


@pytest.mark.slow
def test_a_wrong_model_or_language_is_refused(tiny, tmp_path):
    with pytest.raises(CaemError, match=r"of the type bert.*such as openai/whisper-base"):
        Transcriber(str(write_encoder(tmp_path, "bert")))
    with pytest.raises(CaemError, match="of the type whisper"):
        load_text_encoder(TINY)
    with pytest.raises(CaemError, match=r"no language 'German'\. Give one of af, am"):
        Transcriber(TINY, "German")


def segment(start, end, text, **scores):
    usual = {"tokens": [0] * 9, "avg_logprob": -0.2, "no_speech_prob": 0.1, "compression_ratio": 1.0}
    return types.SimpleNamespace(start=start, end=end, text=text, **usual | scores)


@pytest.mark.parametrize(
    ("first_answer", "asked_again"),
    [
        ([segment(0, 4.5, "one"), segment(4.5, 22, "two")], [(4.4, 20.8)]),
        ([segment(0, 6.3, "one")], [(4.4, 20.8)]),
        ([segment(0, 22, "la la la", tokens=[0] * 99, compression_ratio=9)], [(0, 4.8), (5, 20.8)]),
        (
            [segment(0, 22, "Thank you", tokens=[0] * 99, avg_logprob=-1.2, no_speech_prob=0.7)],
            [(0, 4.8), (5, 20.8)],
        ),
    ],
    ids=["a stretched sentence", "an end in the next sentence", "a loop", "made up"],
)
def test_speech_that_is_left_out_is_heard_again(first_answer, asked_again, monkeypatch):
    asked = []
    one, two = segment(0, 4.5, "one"), segment(5, 21, " two  three", tokens=[0] * 30)

    def segments(_, passages):
        asked.append([(round(passage.start, 1), round(passage.end, 1)) for passage in passages])
        return [first_answer] if len(asked) == 1 else [[two if start else one] for start, _ in asked[-1]]

    monkeypatch.setattr(Transcriber, "_segments", segments)
    passages = transcriber._passages(np.zeros(30 * SAMPLE_RATE, np.float32), [(1.0, 4.0), (6.0, 20.0)])
    assert sorted(object.__new__(Transcriber)._hear(passages)) == [(1, 4, "one"), (6, 20, "two three")]
    assert asked == [[(0, 20.8)], asked_again]


def test_words_over_a_mere_click_are_dropped():
    (passage,) = transcriber._passages(np.zeros(6 * SAMPLE_RATE, np.float32), [(0.0, 3.0), (4.0, 4.04), (5.0, 5.2)])
    assert transcriber._cue_of(segment(3.5, 4.5, "on rivers"), passage) is None
    assert transcriber._cue_of(segment(4.5, 6, "Go"), passage) == (5, 5.2, "Go")


@given(st.lists(st.tuples(st.floats(0.1, 4), st.floats(0.1, 28.4)), max_size=12))
def test_passages_hold_all_speech_once_and_fit_whispers_window(pauses_and_lengths):
    spans = [tuple(pair) for pair in np.cumsum(pauses_and_lengths).reshape(-1, 2).tolist()]
    passages = transcriber._passages(np.broadcast_to(np.float32(0), 400 * SAMPLE_RATE), spans)
    assert [span for passage in passages for span in passage.spans] == spans
    assert all(
        each.start <= each.spans[0][0] and each.spans[-1][1] <= each.end < each.start + 30.001 for each in passages
    )
    assert all(before.end <= after.start for before, after in itertools.pairwise(passages))


def test_word_errors_count_replaced_added_and_dropped_words():
    assert word_errors("The cat sat on the mat.", "the bat sat the mat, down") == 3
