import csv
import errno
import json
import os
import shutil
import threading
import time
from unittest.mock import ANY

import h5py
import numpy as np
import pytest
from helpers import TINY, flags

from caem_jax import CaemError, ZeroShot
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.search.index import drafts
from caem_jax.search.library import VideoLibrary
from caem_jax.search.media.cut import plays_in_browsers
from caem_jax.search.query.matches import Match
from caem_jax.video.decode import FrameReader

pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import colour_of, write_colour_encoder, write_scenes
from tiny_encoders import write_encoder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def videos(tmp_path):
    folder = tmp_path / "videos"
    write_scenes(folder / "day1" / "cam.mp4", [("grey", 11), ("red", 3), ("grey", 6)], sound="aac")
    write_scenes(folder / "day2" / "cam.avi", [("green", 5), ("grey", 9)], codec="mpeg4")
    write_scenes(folder / "other.mkv", [("grey", 4), ("blue", 6)])
    (folder / "notes.txt").write_text("not a video")
    return folder


@pytest.fixture
def search(caem, videos, encoder):
    def run(*words, status=0):
        return caem("search", f"--videos={videos}", f"--encoder={encoder}", *words, status=status)

    return run


def indexed(folder, encoder, **options):
    library = VideoLibrary(folder, encoder=encoder, **options)
    return library, library.update()


def best(library, query):
    match = library.search(query)[0]
    return match.video, match.start, round(match.end, 1)


def test_one_command_goes_from_a_folder_to_clips(search, videos, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in (videos, *videos.rglob("*"))}
    found = json.loads(search("red", "--json", "--top_k=2", f"--clips={tmp_path / 'clips'}").out)
    expected = {"video": "day1/cam.mp4", "start": 11, "end": 14, "score": ANY, "confident": True, "copies": []}
    assert found[0] == expected | {"source": "picture", "unseen": []}
    assert found[0]["score"] > 0.6 > found[1]["score"], "a video without the event must not look as if it had one"
    clip, _ = sorted((tmp_path / "clips").iterdir())
    assert clip.name == "red_01_cam_11.0-14.0s.mp4"
    assert [colour_of(frame) for frame in FrameReader(clip, 10)] == ["red"] * 30
    output = search("blue")
    assert "other.mkv  0:00:04.0  0:00:10.0" in output.out and "not a probability" in output.out
    assert "Indexing" not in output.err
    assert before == {path: path.stat().st_mtime_ns for path in (videos, *videos.rglob("*"))}


def test_a_search_says_when_nothing_matches_and_can_give_all_that_does(search, videos):
    (videos / "other.mkv").unlink()
    lines = search("blue").out.splitlines()
    assert lines[:4] == ["blue", "Nothing matches well.", "", "These are only the closest:"]
    assert {moment["confident"] for moment in json.loads(search("blue", "--json").out)} == {False}
    assert json.loads(search("blue", "--all", "--json").out) == []
    write_scenes(videos / "six.mp4", [("grey", 6), ("red", 3)] * 6)
    found = json.loads(search("red", "--all", "--top_k=2", "--json").out)
    expected = [("day1/cam.mp4", 11, 14)] + [("six.mp4", start, start + 3) for start in range(6, 54, 9)]
    assert sorted((moment["video"], moment["start"], round(moment["end"])) for moment in found) == expected
    leading, _ = search("red").out.split("These are only the closest:")
    assert leading.count(".mp4") == 7 and "Nothing" not in leading


def test_an_encoder_without_a_level_says_so(search, tmp_path):
    unknown = f"--encoder={write_colour_encoder(tmp_path / 'unknown', has_level=False)}"
    assert "Leave out --all" in search("red", unknown, "--all", status=2).err
    assert not list((tmp_path / "cache").rglob("*.f32"))
    output = search("red", unknown).out
    assert "cannot tell whether" in output and "closest" not in output
    assert {moment["confident"] for moment in json.loads(search("red", unknown, "--json").out)} == {None}


def test_words_that_are_spelt_out_letter_by_letter_are_unknown(tmp_path):
    letters, words = (load_text_encoder(str(write_encoder(tmp_path / kind, kind))) for kind in ("siglip", "clip"))
    assert not letters.knows_words("asdfgh qwerty") and letters.knows_words("白い車")
    assert words.knows_words("the quick brown fox") and words.match_level is None


def test_the_wording_changes_nothing_and_an_unseen_word_is_named(search, videos, encoder):
    (videos / "other.mkv").unlink()
    assert search("The RED.", "--json").out == search("red", "--json").out
    best = json.loads(search("red, a blue", "--json").out)[0]
    assert (best["video"], best["start"], best["confident"], best["unseen"]) == ("day1/cam.mp4", 11, False, ["blue"])
    lines = search("red, a blue").out.splitlines()
    assert lines[1] == "Nothing matches well." and lines[5].endswith("picture, unseen: blue")
    zero_shot = ZeroShot(encoder)
    video = zero_shot.encode_file(videos / "day1" / "cam.mp4")
    assert zero_shot.unseen(video, "red, a blue") == ("blue",) and zero_shot.presence(video, "red, a blue") < 0.5
    assert zero_shot.unseen(video, "red") == () and zero_shot.presence(video, "red") > 0.5


def test_a_file_of_queries_gives_json_csv_and_webvtt(search, write, tmp_path):
    queries = f"--queries={write('q.txt', 'green' + chr(10) + '=green </> -->')}"
    answers = json.loads(search(queries, "--json", "--top_k=1", f"--output={tmp_path / 'a.csv'}").out)
    assert [answer["query"] for answer in answers] == ["green", "=green </> -->"]
    with open(tmp_path / "a.csv", newline="") as file:
        _, first, second = csv.reader(file)
    assert first[:4] == ["day2/cam.avi", "0.000", "5.000", "green"] and second[3] == "'=green </> -->"
    search(queries, "--top_k=1", f"--output={tmp_path / 'a.vtt'}")
    cues = (tmp_path / "a.vtt").read_text()
    assert "00:00:00.000 --> 00:00:05.000\ngreen\nday2/cam.avi" in cues and "=green &lt;/&gt; --&gt;" in cues


@pytest.mark.parametrize("name", ["a.csv", "a.vtt", "a.edl", "clips/red_01_cam_11.0-14.0s.mp4"])
def test_a_strangers_file_is_replaced_only_when_asked(name, search, write, tmp_path):
    mine = write(name, "video,start,end,query,score\nday1/cam.mp4,11,14,red,\n")
    flag, before = f"--clips={mine.parent}" if "/" in name else f"--output={mine}", mine.read_bytes()
    assert "--overwrite" in search("red", flag, status=2).err
    assert mine.read_bytes() == before and not (tmp_path / "cache").exists()
    search("red", flag, "--top_k=1", "--overwrite")
    assert mine.read_bytes() != before
    search("red", flag, "--top_k=1")


@pytest.mark.parametrize("name", ["a.csv", "a.vtt"])
@pytest.mark.parametrize(("old", "new"), [(b"11.000", b"11.500"), (b"red", b"rose")])
def test_results_that_someone_has_corrected_are_theirs(name, old, new, search, tmp_path):
    path = tmp_path / name
    flag = f"--output={path}"
    search("red", flag, "--top_k=1")
    path.write_bytes(mine := path.read_bytes().replace(old, new, 1))
    assert "--overwrite" in search("red", flag, status=2).err and path.read_bytes() == mine


def test_cues_of_several_videos_are_written_apart_and_replace_no_strangers(search, write, tmp_path):
    mine = write("a.day1-cam.vtt", "WEBVTT\n")
    flag = f"--output={tmp_path / 'a.vtt'}"
    assert "--overwrite" in search("red", flag, status=2).err and mine.read_text() == "WEBVTT\n"
    assert "a.day1-cam.vtt" in search("red", flag, "--overwrite").err
    assert "11.000 -->" in mine.read_text() and not (tmp_path / "a.vtt").exists()


def test_an_input_is_never_an_output(search, videos, write, tmp_path):
    queries = write("q.csv", "query\nred\n")
    assert "an input of" in search(f"--queries={queries}", f"--output={queries}", "--overwrite", status=2).err
    search("red", "--top_k=1", clips := f"--clips={tmp_path / 'clips'}")
    (videos / "linked.mp4").symlink_to(*(tmp_path / "clips").iterdir())
    assert "an input of" in search("red", clips, "--overwrite", status=2).err


def test_a_repeated_search_leaves_none_of_its_old_clips_and_all_others(search, tmp_path):
    clips = f"--clips={(folder := tmp_path / 'clips')}"
    search("red", clips, "--top_k=3")
    sorted(folder.iterdir())[2].rename(folder / "chosen.mp4")
    search("blue", clips, "--top_k=1")
    search("red", clips, "--top_k=1")
    assert sorted(os.listdir(folder)) == ["blue_01_other_4.0-10.0s.mp4", "chosen.mp4", "red_01_cam_11.0-14.0s.mp4"]


def test_only_new_content_is_encoded(videos, encoder):
    library, update = indexed(videos, encoder)
    assert len(update.encoded) == 3 and library.progress.seconds_done == pytest.approx(44, abs=0.2)
    red = library.video("day1/cam.mp4").id
    (videos / "day1" / "cam.mp4").rename(videos / "moved.mp4")
    (videos / "other.mkv").unlink()
    assert "other.mkv" not in {match.video for match in library.search("blue")}  # even before an update
    write_scenes(videos / "day2" / "cam.avi", [("grey", 8), ("green", 4)], codec="mpeg4")
    update = library.update()
    assert (update.encoded, update.kept) == (["day2/cam.avi"], ["moved.mp4"])
    assert library.video(red).path == "moved.mp4" and best(library, "green") == ("day2/cam.avi", 8, 12)
    library, update = indexed(
        videos.rename(videos.with_name("new")), shutil.copytree(encoder, videos.with_name("e")).as_posix()
    )
    assert not update.encoded and best(library, "red") == ("moved.mp4", 11, 14)


def test_rows_that_no_folder_uses_go_after_a_month(videos, encoder, monkeypatch):
    library, _ = indexed(videos, encoder)
    gone = (videos / "other.mkv").rename(videos.parent / "other.mkv")
    library.update()
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 31 * 86_400)
    library.update()
    gone.rename(videos / "other.mkv")
    assert library.update().encoded == ["other.mkv"]


def test_a_broken_video_is_named_and_not_tried_again_until_it_changes(search, videos, monkeypatch):
    (videos / "bad.mp4").write_text("not a video")
    assert "bad.mp4 cannot be decoded" in search("red").err
    with monkeypatch.context() as patch:
        patch.setattr(FrameReader, "pictures", None)
        assert "bad.mp4 cannot be decoded" in search("red").err
    write_scenes(videos / "bad.mp4", [("red", 2)])
    assert "bad.mp4" in search("red").out


def test_odd_names_and_a_link_loop(search, caem, videos, encoder, tmp_path):
    names = ["-dash.mp4", 'it\'s "é" %d.mp4', os.fsdecode(b"latin\xe9.mp4"), "a:b/new\nline.MP4"]
    (videos / "a:b").mkdir()
    for seconds, name in enumerate(names, 1):
        write_scenes(tmp_path / "plain.mp4", [("grey", 4 + seconds), ("red", 3), ("grey", 6)]).rename(videos / name)
    (videos / "day1" / "loop").symlink_to(videos)
    (videos / "alias").symlink_to(videos / "day1")
    found = json.loads(search("red", "--json", "--top_k=5", f"--clips={tmp_path / '-c l:ips'}").out)
    assert {match["video"] for match in found} == {*names, "day1/cam.mp4"}
    assert len(list((tmp_path / "-c l:ips").iterdir())) == 5 and r"new\nline" in search("red").out
    output = caem("extract", f"--videos={videos}", f"--output={tmp_path / 'f.h5'}", f"--encoder={encoder}")
    assert "7 extracted" in output.out


@pytest.mark.parametrize("pattern", ["*.sqlite", "*.json", "rows/*"])
@pytest.mark.parametrize("harm", [lambda content: content[: len(content) // 2], lambda content: bytes(len(content))])
def test_a_damaged_index_is_rebuilt(pattern, harm, search, tmp_path):
    index = f"--index={tmp_path / 'index'}"
    before = search("red", index).out
    for file in (tmp_path / "index").glob(pattern):
        file.write_bytes(harm(file.read_bytes()))
    after = search("red", index)
    assert after.out == before and "again" in after.err


def test_mistakes_get_one_clear_message(search, caem, videos, encoder, write, tmp_path):
    index = f"--index={tmp_path / 'index'}"
    search("red", index)
    other = write_encoder(tmp_path / "other", "siglip2")
    newer = write("newer/caem-index.json", '{"format_version": 99}').parent
    for words, message in [
        ([], "needs one sentence"),
        ([" ?"], "has no words"),
        (["red " * 3000], "over 10,000 characters"),
        (["red", f"--videos={other}"], "holds no video"),
        (["red", f"--videos={tmp_path / 'nowhere'}"], "is not a folder"),
        (["red", f"--videos={write('bad/a.mp4', 'x').parent}"], "None of the 1 videos"),
        (["red", index, f"--encoder={other}"], "index of another encoder"),
        (["red", index, "--fps=2"], "--fps=1. Use those"),
        (["red", "--fps=1000"], "at most 60"),
        (["red", f"--index={other}"], "something other than an index"),
        (["red", f"--index={newer}"], "newer format"),
        (["red", f"--index={videos / 'index'}"], "never written to"),
        (["red", f"--clips={videos / 'clips'}"], "never written to"),
        (["red", "--output=a.txt"], ".csv or .vtt"),
    ]:
        assert message in search(*words, status=2).err
    assert "day1/cam.mp4" in caem("search", "red", f"--videos={videos}", index).out  # The index knows its encoder.


def test_a_full_disk_is_said_and_blames_no_video(search, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    search("red", "--fps=2")
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "append", full)
        assert "is full" in search("red", status=2).err
    assert "Skipped" not in search("red").err


def test_what_is_ready_can_be_searched_during_an_update_that_can_be_stopped(videos, encoder, search):
    library, stop, seen = VideoLibrary(videos, encoder=encoder), threading.Event(), {}

    def look():
        seen.update(best=best(library, "red"), busy=library.update().busy, command=search("green"))

    def on_progress(progress):
        if progress.current == "day2/cam.avi" and progress.seconds_done > 21 and not stop.is_set():
            (thread := threading.Thread(target=look)).start()
            thread.join()
            stop.set()

    assert library.update(on_progress, stop).encoded == ["day1/cam.mp4"] and library.progress.seconds_left > 0
    assert seen["best"] == ("day1/cam.mp4", 11, 14) and seen["busy"]
    assert "cover 1 of 3 videos" in seen["command"].err
    assert library.update().encoded == ["day2/cam.avi", "other.mkv"]


def test_curves_thumbnails_and_previews(videos, encoder):
    library, _ = indexed(videos, encoder)
    times, scores = library.curve("red", red := library.search("red")[0].video_id)
    assert sorted(times[scores.argsort()[-3:]]) == [11.5, 12.5, 13.5] and scores[times < 9].max() < 0.5
    assert 11 < library.peak("red", Match("day1/cam.mp4", 0, 15, 0, red)) < 14
    assert library.thumbnail(red, 12).startswith(b"\xff\xd8") and library.preview(red) == library.file(red)
    preview = library.preview("day2/cam.avi")
    assert (
        plays_in_browsers(preview) and [colour_of(f) for f in FrameReader(preview, 1)] == ["green"] * 5 + ["grey"] * 9
    )
    with pytest.raises(CaemError, match="No indexed video"):
        library.file("../videos/notes.txt")
    os.remove(library.file(red))
    with pytest.raises(CaemError, match="has gone or changed"):
        library.thumbnail(red, 1)


def test_still_frames_can_be_skipped(videos, encoder):
    write_scenes(videos / "day1" / "cam.mp4", [("grey", 7), ("red", 3), ("grey", 10)], codec="mpeg4")
    library, _ = indexed(videos, encoder, skip_still=True)
    assert best(library, "red") == ("day1/cam.mp4", 7, 10) and len(np.unique(library.rows("day1/cam.mp4"), axis=0)) <= 3
    assert indexed(videos, encoder)[1].encoded, "rows that skip frames must not stand in for exact ones"


def test_extract_copies_indexed_rows(caem, videos, encoder, tmp_path, monkeypatch):
    command = ["extract", f"--videos={videos}", f"--encoder={encoder}"]
    caem(*command, f"--output={tmp_path / 'encoded.h5'}")
    indexed(videos, encoder)[0].write_features(tmp_path / "written.h5")
    monkeypatch.setattr(FrameReader, "pictures", None)
    caem(*command, f"--output={tmp_path / 'copied.h5'}")
    assert "3 already there" in caem(*command, f"--output={tmp_path / 'written.h5'}").out
    for name in ("copied.h5", "written.h5"):
        with h5py.File(tmp_path / "encoded.h5") as encoded, h5py.File(tmp_path / name) as copied:
            for video in ("day1/cam", "day2/cam", "other"):
                np.testing.assert_array_equal(copied[video], encoded[video])
                assert dict(copied[video].attrs) == dict(encoded[video].attrs)


@pytest.mark.slow
def test_a_model_ranks_and_trims(caem, encoder, write, tiny_run, tmp_path):
    folder = tmp_path / "flat"
    for n, colour in enumerate(["red", "green", "blue", "grey"]):
        write_scenes(folder / f"{colour}.mp4", [("grey", 2), (colour, 4 + n), ("grey", 2)])
    library, _ = indexed(folder, encoder)
    library.write_features(tmp_path / "f.h5")
    table = write(
        "m.csv", "video,start,end,query\n" + "".join(f"{v.path},2,6,{v.path[:-4]}\n" for v in library.videos())
    )
    data = {"data.annotations": table, "data.features": tmp_path / "f.h5", "data.text_encoder": encoder}
    caem("--config=custom:small", *flags(TINY | data | {"train.epochs": 1}), f"--workdir={tmp_path / 'run'}")
    command = ["search", "red", f"--videos={folder}", f"--model={tmp_path / 'run'}"]
    first, *others = json.loads(caem(*command, "--json").out)
    assert first["video"] == "red.mp4" and first["confident"] and not any(found["confident"] for found in others)
    assert [found["video"] for found in json.loads(caem(*command, "--json", "--all").out)] == ["red.mp4"]
    library.use_model(tmp_path / "run")
    own = library.model.ground(np.array(library.rows("red.mp4")), "red", library.video("red.mp4").duration)
    assert (first["start"], first["end"]) in [pytest.approx(moment[:2]) for moment in own]
    assert "was trained on rows of" in caem(*command, "--fps=2", status=2).err
    assert "did not make" in caem(*command, f"--model={tiny_run}", status=2).err
