import json
import shutil
import threading

import h5py
import numpy as np
import pytest

from caem_jax import CaemError, VideoLibrary

pytest.importorskip("av", reason="needs the video extra")

from made_up_speech import LECTURE, BagOfWords, use_bag_of_words, use_transcriber, write_srt
from made_up_videos import write_scenes

from caem_jax.encoders.extractor import SpeechExtractor
from caem_jax.readers.cues import Cue
from caem_jax.search.results import write_results
from caem_jax.video.subtitles import files_by_video


@pytest.fixture
def videos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    use_bag_of_words(monkeypatch)
    folder = tmp_path / "videos"
    write_scenes(folder / "talk.mp4", [("grey", 20)], sound="aac")
    write_scenes(folder / "cam.mp4", [("grey", 4), ("red", 3), ("grey", 5)])
    write_srt(folder / "talk.en.srt", LECTURE)
    return folder


@pytest.fixture
def library(videos, encoder):
    library = VideoLibrary(videos, encoder=encoder)
    assert not library.update().broken
    return library


def places(library, query, **options):
    matches = library.search(query, **options)
    return [(match.video, match.start, match.end, match.source) for match in matches if match.confident]


def test_meaning_and_the_picture_share_one_list(library):
    best = library.search("sunlight feeds the leaves sugar and water")[0]
    assert (best.video, best.start, best.end, best.source, best.confident) == ("talk.mp4", 4, 9, "speech", True)
    assert best.text == LECTURE[1][2]
    assert library.search("red", 3)[0] == library.search("red", 3, in_="picture")[0]
    assert places(library, "red") == [("cam.mp4", 4, 7, "picture")]
    assert {match.source for match in library.search("red", in_="speech")} == {"speech"}
    times, scores = library.curve("sunlight feeds the leaves sugar and water", "talk.mp4", "speech")
    assert times[scores >= 0.5].min() >= 3.5 and times[scores >= 0.5].max() <= 9.5


@pytest.mark.parametrize(
    ("query", "span"),
    [
        ("okonkwo", (9, 12)),
        ("where does she bring up Okonkwo's name, Okonkwo?", None),
        ("an elephant dances with Okonkwo", None),
        ("a swimmer wins the 4471 metres", None),
        ("Ada Okonkwo", (9, 12)),
        ("is it Okonkwo, at 4471?", (9, 12)),
        ('"long and rainy summer"', (9, 15)),
        ("“CAFE gardens”", (12, 15)),
        ('"summer rainy"', None),
        ('"welcome" "sugar"', (1, 9)),
        ('"sugar" OR x* NEAR(a: ^ \' \0', (4, 9)),
    ],
)
def test_exact_words(library, query, span):
    found = places(library, query, in_="speech")
    assert found == ([("talk.mp4", *span, "speech")] if span else [])


def test_talk_short_of_a_match_comes_before_pictures_of_nothing_like_it(library):
    best = library.search("how leaves get sugar from light")[0]
    assert (best.source, best.start, best.confident) == ("speech", 4, False)


def test_forced_subtitles_leave_a_video_to_be_transcribed(library, videos, monkeypatch):
    use_transcriber(monkeypatch)
    (videos / "talk.en.srt").unlink()
    write_srt(videos / "talk.en.forced.srt", [(16, 18, "Exit")])
    library.update()
    library.transcribe()
    assert library.tracks("talk.mp4") == ["transcript", "talk.en.forced.srt"]


def test_a_name_lifts_a_moment_by_its_share_of_the_query(library):
    best = library.search("elephants dance with Okonkwo", in_="speech")[0]
    assert (best.start, best.confident) == (9, False) and 0.9 / 4 <= best.score <= 1 / 4


def test_words_that_are_said_far_apart_are_no_phrase(library):
    tracks = library._speech.tracks
    cues = [Cue(1, 3, "a white"), Cue(3480, 3482, "car"), Cue(3484, 3486, "park")]
    tracks.record("far.mp4", "", 3600, {"far.srt": cues}, {}, False)
    (track,) = tracks.by_path()["far.mp4"].tracks.values()
    for phrases in (["white car"], ["white", "car"], ["?"]):
        assert tracks.occurrences(phrases, {track}, None) == {}
    assert tracks.occurrences(["car park"], {track}, None) == {track: [(3480, 3486)]}


def test_every_script_is_found_through_the_index_and_shown_as_written(library, videos):
    said = ["ＮＨＫ in Łódź", "서울에서 만나요", "आज दाल बनी है", "वह दिल से गाता है"]
    write_srt(videos / "talk.en.srt", [(4 * n, 4 * n + 2, words) for n, words in enumerate(said)])
    library.update()
    for query, words in zip(["nhk in lodz", "서울", "दाल", "दिल"], said, strict=True):
        assert [match.text for match in library.search(f'"{query}"')] == [words]


def test_a_match_names_its_track_also_beside_a_copy(library, videos):
    (videos / "more").mkdir()
    shutil.copy(videos / "talk.mp4", videos / "more")
    write_srt(videos / "more" / "talk.de.srt", [(16, 18, "Guten Abend")])
    library.update()
    (match,) = library.search('"guten abend"')
    assert match.track == "more/talk.de.srt"
    assert sorted(library.tracks(match.video_id)) == ["more/talk.de.srt", "talk.en.srt"]
    assert library.cues("talk.mp4", match.track) == [(16, 18, "Guten Abend")] and library.cues("talk.mp4") == LECTURE
    times, scores = library.curve('"guten abend"', "talk.mp4")
    assert times[scores > 0].tolist() == [16.5, 17.5]


def test_a_file_that_fits_no_video_is_named(library, videos):
    write_srt(videos / "lecture.srt", LECTURE)
    assert "fits no single video" in library.update().broken["lecture.srt"]


def test_the_index_keeps_the_encoding_that_was_given(library, videos, encoder):
    (videos / "cam.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\ncafé\n", "mac-roman")
    for given, is_right in [(None, False), ("mac-roman", True), (None, True), ("", False)]:
        VideoLibrary(videos, encoder=encoder, subtitle_encoding=given).update()
        assert (library.cues("cam.mp4") == [(1, 2, "café")]) is is_right
    with pytest.raises(CaemError, match="not an encoding"):
        VideoLibrary(videos, encoder=encoder, subtitle_encoding="polish")


def test_a_quoted_phrase_must_be_said_unless_nothing_is(library, videos):
    assert library.search('"red"') == []
    assert "leave the marks out" in library.remarks('"red"')[0]
    write_srt(videos / "talk.en.srt", [(2, 5, "今日は東京タワーに行きます")])
    library.update()
    assert [match.text for match in library.search('"東京"')] == ["今日は東京タワーに行きます"]
    (videos / "talk.en.srt").unlink()
    library.update()
    assert library.search('"red"')[0].source == "picture"
    assert "no speech to search" in library.remarks("red", "speech")[0]


def test_text_follows_its_files_and_is_encoded_once(library, videos):
    BagOfWords.encoded.clear()
    for name in ("talk.mp4", "talk.en.srt"):
        (videos / name).rename(videos / name.replace("talk", "week 1"))
    write_scenes(videos / "angle.mp4", [("blue", 20)])
    shutil.copy(videos / "week 1.en.srt", videos / "angle.SRT")
    library.update()
    assert BagOfWords.encoded == []
    assert sorted(place[0] for place in places(library, "okonkwo", in_="speech")) == ["angle.mp4", "week 1.mp4"]
    (videos / "angle.SRT").write_text("1\n00:00:01,000 --> soon\nhello\n")
    write_srt(videos / "cam.srt", [(3601, 3605, "an hour late")])
    broken = library.update().broken
    assert sorted(broken) == ["angle.SRT", "cam.srt"] and "line 2" in broken["angle.SRT"]
    assert [place[0] for place in places(library, "okonkwo", in_="speech")] == ["week 1.mp4"]


def test_the_rows_of_deleted_subtitles_go_in_the_end(library, videos, monkeypatch):
    monkeypatch.setattr("caem_jax.search.index.store.KEEP_DAYS", -1)
    assert len(list(library.index.glob("speech/*/rows/*.f32"))) == 1
    library.update()
    assert len(list(library.index.glob("speech/*/rows/*.f32"))) == 1
    (videos / "talk.en.srt").unlink()
    library.update()
    assert not list(library.index.glob("speech/*/rows/*.f32"))


def test_subtitle_files_go_to_the_video_with_the_longest_name(tmp_path):
    for name in ("a.mp4", "a.mkv", "a.2.mp4", "a.srt", "a.2.de.vtt", "a.mkv.ass", "ab.srt", "._a.srt", "Subs/a.2.srt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = {video: [path.rpartition("/")[2] for path in paths] for video, paths in files_by_video(tmp_path).items()}
    assert found == {"a.mp4": ["a.srt"], "a.mkv": ["a.srt", "a.mkv.ass"], "a.2.mp4": ["a.2.de.vtt", "a.2.srt"]}


def test_rows_hold_a_passage_and_are_zero_in_a_pause(videos):
    extractor = SpeechExtractor("any")
    rows = extractor.rows([Cue(1, 2, "one"), Cue(2, 3, "two"), Cue(9, 10, "three")], 11)
    both, alone = extractor.tower.sentence_vectors(["one two", "three"])
    np.testing.assert_array_equal(rows, [0 * both, *[both] * 5, *[0 * both] * 3, alone, alone])


def test_the_encoder_waits_for_text_and_its_absence_stops_nothing(caem, videos, encoder):
    where = [f"--videos={videos}", f"--encoder={encoder}", "--json"]
    output = caem("search", "Okonkwo", *where, "--speech_encoder=absent")
    assert "exact words alone" in output.err and "Could not download absent" in output.err
    said = [(moment["start"], moment["text"]) for moment in json.loads(output.out) if moment["source"] == "speech"]
    assert said == [(9, LECTURE[2][2])]
    (videos / "talk.en.srt").unlink()
    output = caem("search", "red", *where)
    assert json.loads(output.out)[0]["video"] == "cam.mp4" and BagOfWords.opened == 0
    assert "1 video has sound and no subtitles" in output.err


def test_transcribing_resumes_and_yields_to_subtitles(library, videos, monkeypatch, encoder):
    calls = use_transcriber(monkeypatch)
    assert library.transcribe() == {} and calls == []
    (videos / "talk.en.srt").unlink()
    library.update()
    stop = threading.Event()
    library.transcribe(lambda progress: progress.seconds_done >= 9 and stop.set(), stop)
    assert library.cues("talk.mp4") == LECTURE[:2] and [video.path for video in library.untranscribed()] == ["talk.mp4"]
    library.transcribe()
    library.transcribe()
    assert calls == [("openai/whisper-base", 0), ("openai/whisper-base", 9)]
    assert library.cues("talk.mp4") == LECTURE and library.untranscribed() == []
    assert places(library, "okonkwo", in_="speech") == [("talk.mp4", 9, 12, "speech")]
    VideoLibrary(videos, encoder=encoder, transcriber="larger").transcribe()
    assert calls[2:] == [("larger", 0)]
    write_srt(videos / "talk.vtt", [(1, 3, "corrected")])
    library.update()
    assert library.cues("talk.mp4") == [(1, 3, "corrected")]
    assert not VideoLibrary(videos, encoder=encoder).update().broken and not list(library.index.glob("*.damaged"))


def test_extract_writes_the_rows_of_speech(caem, videos, encoder, tmp_path):
    output = tmp_path / "speech.hdf5"
    where = [f"--encoder={encoder}", f"--output={output}"]
    assert "no text: cam.mp4" in caem("extract", f"--videos={videos}", "--in=speech", *where).err
    write_srt(videos / "cam.srt", LECTURE[:1])
    caem("extract", f"--videos={videos / 'cam.mp4'}", "--in=speech", *where)
    with h5py.File(output) as file:
        assert sorted(file) == ["cam", "talk"] and json.loads(file.attrs["caem_extractor"])["kind"] == "speech"
        np.testing.assert_array_equal(file["talk"][()], SpeechExtractor("any").features(videos / "talk.mp4")[0])
        np.testing.assert_array_equal(file["talk"][5], BagOfWords("any").sentence_vectors([LECTURE[1][2]])[0])
    assert "not of the picture" in caem("extract", f"--videos={videos}", *where, status=2).err


def test_a_name_leads_the_list_and_shows_in_the_curve(library):
    assert library.search("Okonkwo", in_="speech")[0].score >= 0.9 > library.search("lecture", in_="speech")[0].score
    times, scores = library.curve('"Okonkwo"', "talk.mp4")
    assert times[scores > 0].tolist() == [9.5, 10.5, 11.5]


def test_results_beside_a_video_are_not_its_subtitles(library, videos):
    write_results(videos / "cam.vtt", {"red": library.search("red", 1)})
    assert not library.update().broken and library.cues("cam.mp4") == []


def test_a_picture_is_not_looked_for_in_speech(library):
    with pytest.raises(CaemError, match="cannot be looked for in speech"):
        library.search(library.moment("cam.mp4", 4, 7), in_="speech")
