import shutil

import h5py
import pytest

pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes
from tiny_encoders import write_encoder


@pytest.fixture
def extract(caem, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_encoder(tmp_path / "encoder", "clip")

    def run(folder, encoder="encoder", status=0):
        paths = {"videos": folder, "output": "f.h5", "encoder": encoder}
        return caem("extract", *(f"--{flag}={tmp_path / name}" for flag, name in paths.items()), status=status)

    return run


def rows_of(path, *videos):
    with h5py.File(path) as file:
        return [len(file[video]) for video in videos]


def test_namesakes_of_two_folders_are_refused_or_kept_apart(extract, tmp_path):
    for seconds, day in enumerate(["day1", "day2"], 2):
        write_scenes(tmp_path / "all" / day / "plain.mp4", [("red", seconds)])
    extract("all/day1")
    assert "Extract the folder above both" in extract("all/day2", status=2).err
    extract("all")
    assert rows_of(tmp_path / "f.h5", "plain", "day1/plain", "day2/plain") == [2, 2, 3]
    assert "0 extracted, 2 already there" in extract("all").out and not (tmp_path / "f.h5.parts").exists()
    write_scenes(tmp_path / "all" / "day1.mp4", [("red", 1)])
    assert "'day1' is the name of a video, and of the folder" in extract("all", status=2).err


def test_a_users_file_among_the_parts_is_kept(extract, write, tmp_path):
    write_scenes(tmp_path / "videos" / "day" / "a.mp4", [("red", 1)])
    mine = [write(f"f.h5.parts/{name}", "mine") for name in ("notes.txt", "day/b.hdf5")]
    extract("videos")
    assert sorted(path for path in (tmp_path / "f.h5.parts").rglob("*.*")) == sorted(mine)


def test_a_file_of_the_first_release_resumes_even_with_the_encoder_moved(extract, tmp_path):
    for seconds, name in enumerate("ab", 1):
        write_scenes(tmp_path / "videos" / f"{name}.mp4", [("red", seconds)])
    extract("videos")
    with h5py.File(tmp_path / "f.h5", "r+") as file:
        for rows in file.values():
            del rows.attrs["source_path"]  # All that the first release did not write.
    shutil.move(tmp_path / "encoder", tmp_path / "moved")
    write_scenes(tmp_path / "elsewhere" / "a.mp4", [("blue", 4)])
    assert "already holds a video 'a'" in extract("elsewhere", "moved", status=2).err
    write_scenes(tmp_path / "videos" / "b.mp4", [("red", 5)])
    assert "1 extracted, 1 already there" in extract("videos", "moved").out
    assert rows_of(tmp_path / "f.h5", "a", "b") == [1, 5]


def test_a_strangers_file_is_replaced_only_when_asked_and_a_video_never(caem, extract, write, tmp_path):
    video = write_scenes(tmp_path / "videos" / "a.mp4", [("red", 2)])
    mine, before = write("f.h5", "mine"), video.read_bytes()
    assert "--overwrite" in extract("videos", status=2).err and mine.read_text() == "mine"
    command = ["extract", f"--videos={video.parent}", f"--encoder={tmp_path / 'encoder'}", "--overwrite"]
    assert "an input of this command" in caem(*command, f"--output={video}", status=2).err
    (link := tmp_path / "link.h5").symlink_to(mine)
    caem(*command, f"--output={link}")
    assert rows_of(mine, "a") == [2] and link.is_symlink() and video.read_bytes() == before
