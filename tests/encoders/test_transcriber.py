import numpy as np
import pytest
from helpers import FIXTURES, read_json

pytest.importorskip("av", reason="needs the video extra")

from tiny_encoders import write_encoder

from caem_jax import CaemError
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.transcriber import Transcriber, repeats_at_end
from caem_jax.encoders.whisper import SAMPLE_RATE, WINDOW, Whisper, log_mel
from caem_jax.profiling.speech_speed import word_errors
from caem_jax.video.sound import mono_samples
from caem_jax.video.subtitles import read_file

CLIPS = FIXTURES / "speech"
RECORDED = read_json(CLIPS / "recorded.json")
END, ENGLISH, TIME = 50257, 50259, 50364  # Whisper's tokens; the last is second 0, and each next one 0.02 s later


def sound_of(name):
    return np.concatenate(list(mono_samples(CLIPS / f"{name}.webm", SAMPLE_RATE)))[:WINDOW]


@pytest.fixture(scope="module")
def tiny():
    try:
        return Transcriber("openai/whisper-tiny", "float32")
    except CaemError as error:
        if not str(error).startswith("Could not download"):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.fixture
def hear(tiny, monkeypatch):
    """Transcribes samples in place of a file's sound."""

    def run(*pieces):
        sound = (np.asarray(piece, np.float32) for piece in pieces)
        monkeypatch.setattr("caem_jax.encoders.transcriber.mono_samples", lambda *_: sound)
        return list(tiny.transcribe("made up"))

    return run


def test_the_spectrogram_is_that_of_transformers():
    np.testing.assert_allclose(log_mel(sound_of("lecture"), 80)[100], RECORDED["spectrogram"], atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lecture", "german"])
def test_tokens_and_language_are_those_of_transformers(name, tiny):
    decoded = tiny.decode(sound_of(name))
    assert {"language": decoded.language, "tokens": decoded.tokens} == RECORDED[name] and decoded.is_speech


@pytest.mark.slow
def test_a_long_clip_is_written_down_on_time_and_resumes_exactly(tiny):
    first, *rest = tiny.transcribe(CLIPS / "recipe.webm")
    cues = [cue for heard in (first, *rest) for cue in heard.cues]
    said = read_file(CLIPS / "recipe.srt")
    assert word_errors(*(" ".join(cue.text for cue in text) for text in (said, cues))) <= 10  # of 112 words
    assert cues[-1].end == pytest.approx(said[-1].end, abs=1) and rest[-1].reached == pytest.approx(44.92, abs=0.02)
    assert first.language == "en" and first.reached == first.cues[-1].end < 30
    assert list(tiny.transcribe(CLIPS / "recipe.webm", first.reached, first.language)) == rest


@pytest.mark.slow
def test_silence_and_music_give_no_text_and_later_speech_keeps_its_time(hear):
    seconds = np.arange(WINDOW) / SAMPLE_RATE
    pitch = 220 * 2 ** (np.repeat(np.random.RandomState(0).choice([0, 2, 4, 7, 9, 12], 60), WINDOW // 60) / 12)
    tune = sum(np.sin(2 * np.pi * pitch * n * seconds) / n for n in (1, 2, 3)) * np.exp(-5 * (seconds % 0.5)) / 5
    music, *silences, speech = hear(tune, np.zeros(40 * SAMPLE_RATE), sound_of("german"))
    assert music == ([], 30, None) and silences == [([], 60, None), ([], 69.8, None)]
    assert speech.language == "de" and speech.cues[0].start == 69.8 and "Morgen" in speech.cues[0].text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cues", "reached"),
    [
        ([0, " Go", " on", *[" and", " on"] * 200], [(0, 7, "Go on and")], 7),
        ([0, " ...", 4, 4, " Yes", 5, 5, " Yes", 6], [(4, 6, "Yes")], 30),
        ([0, " One", 9, 12, " unfinished"], [(0, 9, "One")], 9),
        ([0, " Endless"], [(0, 30, "Endless")], 30),
        ([0, " Stuck", 0.02, 0.02], [(0, 0.02, "Stuck")], 1),
    ],
    ids=["a loop", "no words", "an open piece", "no end", "no progress"],
)
def test_what_whisper_writes_becomes_cues(script, cues, reached, tiny, hear, monkeypatch):
    parts = ([TIME + round(50 * p)] if not isinstance(p, str) else tiny._tokenizer.encode(p).ids for p in script)
    tokens = [token for part in parts for token in part if not END <= token < TIME]
    wanted = [ENGLISH, ENGLISH, *tokens, END]

    def next_logits(token, place):
        logits = np.zeros(51865, np.float32)
        logits[[TIME + 7 * 50, END]] = 10
        logits[wanted[min(place, len(wanted) - 1)]] = 30
        return logits

    monkeypatch.setattr(Whisper, "listen", lambda *_: next_logits)
    assert hear(np.sin(np.arange(WINDOW)))[0] == (cues, reached, "en")


@pytest.mark.parametrize(
    ("tokens", "repeats"),
    [([9, *[1] * 16], 15), ([1] * 15, 0), ([9, *[1, 2, 3, 4, 5] * 4], 15), ([9, *[1, 2, 3, 4, 5, 6] * 3], 0), ([], 0)],
)
def test_a_loop_is_a_phrase_that_comes_often_and_for_long(tokens, repeats):
    assert repeats_at_end(tokens) == repeats


def test_word_errors_count_replaced_added_and_dropped_words():
    assert word_errors("The cat sat on the mat.", "the bat sat the mat, down") == 3


@pytest.mark.slow
def test_a_wrong_model_or_language_is_refused(tiny, tmp_path):
    with pytest.raises(CaemError, match=r"of the type bert.*such as openai/whisper-base"):
        Transcriber(str(write_encoder(tmp_path, "bert")))
    with pytest.raises(CaemError, match="of the type whisper"):
        load_text_encoder("openai/whisper-tiny")
    with pytest.raises(CaemError, match=r"no language 'German'\. Give one of af, am"):
        next(tiny.transcribe(CLIPS / "german.webm", language="German"))
