"""Files with no picture, and which videos are transcribed, with a stand-in for Whisper."""

import json

import h5py
import jax
import numpy as np
import pytest

from caem_jax import CaemError, VideoLibrary, extract

pytest.importorskip("av", reason="needs the video extra")

from made_up_speech import LECTURE, use_bag_of_words, use_transcriber, write_srt
from made_up_videos import write_scenes, write_sound

from caem_jax.search.index.transcript_files import Transcript, Transcripts
from caem_jax.search.index.video_files import checksum


@pytest.fixture
def videos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    use_bag_of_words(monkeypatch)
    write_scenes(tmp_path / "videos" / "cam.mp4", [("grey", 4), ("red", 3), ("grey", 5)])
    write_sound(tmp_path / "videos" / "a talk.wav", np.zeros((1, 20 * 16_000)))
    write_sound(tmp_path / "videos" / "music.mkv", np.zeros((1, 3 * 16_000)))
    return tmp_path / "videos"


@pytest.fixture
def calls(monkeypatch):
    return use_transcriber(monkeypatch)


def updated(videos, encoder, **options):
    library = VideoLibrary(videos, encoder=encoder, **options)
    assert not library.update().broken
    return library


def test_a_file_of_sound_is_searched_by_its_speech_and_never_by_a_picture(videos, encoder, tmp_path):
    write_srt(videos / "a talk.srt", LECTURE)
    library = updated(videos, encoder)
    best = library.search("sunlight feeds the leaves sugar and water")[0]
    assert (best.video, best.start, best.end) == ("a talk.wav", 4, 9)
    seen = library.search("red", in_="picture")
    assert {match.video for match in seen} == {"cam.mp4"} and (seen[0].start, seen[0].end) == (4, 7)
    times, scores = library.curve('"4471"', "a talk.wav")
    assert len(times) == 20 and 9 <= times[scores.argmax()] <= 12
    assert library.preview("a talk.wav") == videos / "a talk.wav"
    with pytest.raises(CaemError, match="has sound and no picture"):
        library.moment("a talk.wav", 1, 2)
    assert updated(videos / "a talk.wav", encoder).search("red", in_="picture") == []
    assert extract(videos, tmp_path / "rows.h5", encoder=encoder).broken == [videos / "music.mkv"]
    with h5py.File(tmp_path / "rows.h5") as file:
        assert list(file) == ["cam"]


def test_forced_subtitles_stop_no_transcript_and_a_video_without_words_is_named(videos, encoder, calls, caem):
    write_srt(videos / "a talk.forced.srt", [(17, 19, "Emergency exit")])
    where = [f"--videos={videos}", f"--encoder={encoder}", "--json"]
    answer = caem("search", "Okonkwo", "--transcribe", *where)
    assert json.loads(answer.out)[0]["track"] == "transcript"
    assert "No words were heard in the sound of music.mkv." in answer.err
    assert json.loads(caem("search", '"emergency exit"', *where).out)[0]["start"] == 17


def test_a_transcript_is_made_again_for_a_named_language_or_if_an_old_one_is_empty(videos, encoder, calls):
    library = updated(videos, encoder, include="a talk.wav")
    Transcripts(library.index).keep(checksum(videos / "a talk.wav"), Transcript("openai/whisper-base", 20, None, True))
    for language, count in [(None, 1), (None, 1), ("de", 2), ("de", 2), (None, 2)]:
        library = updated(videos, encoder, include="a talk.wav", language=language)
        library.transcribe()
        assert len(calls) == count and library.cues("a talk.wav") == LECTURE


def test_processes_share_the_videos_and_the_first_enters_them_all(videos, encoder, calls, monkeypatch):
    first = updated(videos, encoder)
    second = VideoLibrary(videos, encoder=encoder)
    heard = []

    def barrier(name):  # The second process runs while the first waits.
        if name == "transcribing done" and not jax.process_index():
            heard.append(len(calls))
            with monkeypatch.context() as patch:
                patch.setattr("jax.process_index", lambda: 1)
                second.transcribe(shared=True)
            heard.append(len(calls))

    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr("caem_jax.search.index.indexing.wait_for_all_processes", barrier)
    assert first.transcribe(shared=True) == {}
    assert heard == [1, 2] and len(calls) == 2 and first.untranscribed() == []
