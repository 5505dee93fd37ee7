"""Which files the index takes, its two passes, and what is left of it after a stop."""

import errno
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import zlib

import h5py
import numpy as np
import pytest

from caem_jax import Extractor, VideoLibrary, extract, files
from caem_jax.encoders.towers import VisionTower
from caem_jax.search.index import encoding, store
from caem_jax.search.index.extraction import write_features
from caem_jax.search.index.video_files import checksum

pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes

LONG = [("grey", 37), ("red", 14), ("grey", 49)]


@pytest.fixture
def videos(tmp_path):
    write_scenes(tmp_path / "videos" / "long.mp4", LONG)
    write_scenes(tmp_path / "videos" / "short.mkv", [("blue", 3)])
    return tmp_path / "videos"


@pytest.fixture
def opened(videos, encoder, tmp_path):
    return lambda index="index", **options: VideoLibrary(videos, encoder=encoder, index=tmp_path / index, **options)


def rows(library):
    return {video.path: (video.duration, library.rows(video.path).tobytes()) for video in library.videos()}


def in_one_pass(opened, **options):
    library = opened("single", **options)
    library.update()
    return rows(library)


def test_cameras_files_are_taken_a_drives_own_are_not_and_others_are_named(opened, videos, write):
    for name in ("00001.MTS", "@eaDir/a.mp4", "#recycle/a.mp4", "$RECYCLE.BIN/a.mp4", "recording.bin"):
        (videos / name).parent.mkdir(exist_ok=True)
        shutil.copy(videos / "short.mkv", videos / name)
    for name in ("notes.txt", "a.xmp", "sheet.pdf", "small.xyz"):
        write(f"videos/{name}", "no video")
    write("videos/large.braw", bytes(2 * 10**7))
    for _ in range(2):
        library = opened()
        broken = library.update().broken
        assert [video.path for video in library.videos()] == ["00001.MTS", "long.mp4", "short.mkv"]
        assert list(broken) == ["large.braw", "recording.bin"] and "add .mp4" in broken["recording.bin"]


def test_identical_copies_are_encoded_once_and_listed_once(opened, videos, frames):
    shutil.copy(videos / "long.mp4", videos / "z.mp4")
    library = opened()
    assert library.update().kept == ["z.mp4"] and len(frames) == 103
    red = [match for match in library.search("red") if (match.start, match.end) == (37, 51)]
    assert [(match.video, match.copies) for match in red] == [("long.mp4", ("z.mp4",))]
    (videos / "long.mp4").unlink()
    assert (library.search("red")[0].video, library.search("red")[0].copies) == ("z.mp4", ())


def test_a_new_mode_costs_no_reading(opened, videos, monkeypatch):
    opened().update()
    (videos / "long.mp4").chmod(0o600)
    monkeypatch.setattr(encoding, "checksum", None)
    assert opened().update().kept == ["long.mp4", "short.mkv"]


def test_a_drives_error_is_tried_again(opened, videos, monkeypatch):
    path_type = type(files.absolute(videos))
    usual = path_type.open

    def failing(path, *rest, **options):
        file = usual(path, *rest, **options)
        if path.name == "long.mp4" and threading.current_thread().name == "decoder" and opens.pop():
            file.close()
            raise OSError(errno.EIO, "Input/output error")
        return file

    opens = [True, False]  # The checksum can be read, and then the drive fails.
    with monkeypatch.context() as patch:
        patch.setattr(path_type, "open", failing)
        assert "Input/output error" in opened().update().broken["long.mp4"]
    assert opened().update().encoded == ["long.mp4"]


def test_the_first_pass_is_sparse_and_filling_in_mends_the_ends(opened, frames):
    library = opened()
    library.update(quick=True)
    assert len(frames) == 13 + 1 and library.coverage() == (2, 0, pytest.approx(14 / 103, abs=0.01))
    assert not library.update(quick=True).encoded
    rough = library.search("red", 1)
    assert rough[0].video == "long.mp4" and (rough[0].start, rough[0].end) != (37, 51)
    assert library.fill_in(rough) and not library.fill_in(rough) and len(frames) < 50
    assert [(match.start, match.end) for match in library.search("red", 1)] == [(37, 51)]
    library.update()
    assert library.coverage().remark() == "" and rows(library) == in_one_pass(opened)
    assert not list((library.index / "drafts").iterdir())


def test_the_first_pass_looks_closer_between_rows_that_differ(opened, videos, frames):
    """The test above has the same scenes before a fixed camera. Red begins at 37 s and ends at 51."""
    write_scenes(videos / "long.mp4", LONG, part=1)
    library = opened()
    assert library.update(quick=True).encoded == ["long.mp4", "short.mkv"]
    (draft,) = [each.content.draft for each in library._ready.all() if each.video.path == "long.mp4"]
    assert np.flatnonzero(draft.is_exact).tolist() == [36, 51, 54] and len(frames) == 13 + 3 + 1
    library.update(quick=True)
    assert len(frames) == 13 + 3 + 1
    library.update()
    assert rows(library) == in_one_pass(opened)


def test_the_commands(caem, videos, encoder, tmp_path):
    where = [f"--videos={videos}", f"--encoder={encoder}", f"--index={tmp_path / 'index'}"]
    output = caem("search", "red", "--quick", "--json", "--top_k=1", *where)
    (found,) = json.loads(output.out)
    assert (found["start"], found["end"]) == (37, 51) and "cover 2 of 2 videos, and 40%" in output.err
    assert "2 encoded, 0 already there or copies, 0 skipped" in caem("index", *where).out
    assert json.loads(caem("index", "--json", *where).out)["kept"] == ["long.mp4", "short.mkv"]
    assert "cover" not in caem("search", "red", "--quick", *where).err


def test_provisional_rows_never_reach_a_feature_file(opened, tmp_path):
    library = opened()
    library.update(quick=True)
    library.write_features(tmp_path / "f.h5")
    with h5py.File(tmp_path / "f.h5") as file:
        assert file["long"][...].tobytes() == in_one_pass(opened)["long.mp4"][1]


@pytest.mark.parametrize("skip_still", [False, True])
@pytest.mark.parametrize("harm", [lambda data: data, lambda data: data[:-9], lambda data: data[:-40] + bytes(40)])
def test_a_stop_inside_a_video_loses_no_rows(opened, videos, frames, skip_still, harm):
    write_scenes(videos / "long.mp4", [(colour, 2.5) for colour in ("red", "grey", "green", "blue") * 10])
    library, stop = opened(skip_still=skip_still), threading.Event()
    library.update(lambda progress: progress.seconds_done > 75 and stop.set(), stop)
    (draft,) = (library.index / "drafts").iterdir()
    draft.write_bytes(harm(draft.read_bytes()))
    assert library.videos() == []
    frames.clear()
    library.update()
    assert len(frames) < 32 and rows(library) == in_one_pass(opened, skip_still=skip_still)


def test_an_index_of_format_1_keeps_its_right_rows_and_mends_the_rest(opened, videos):
    write_scenes(videos / "held.mkv", [("red", 2), (None, 4)], sound="mp2")
    library = opened()
    library.update()
    with sqlite3.connect(library.index / store.CATALOGUE) as db:
        db.execute("UPDATE contents SET duration = 2 WHERE checksum = ?", [checksum(videos / "held.mkv")])
        db.execute("UPDATE files SET checksum = NULL, problem = 'cut short' WHERE path = ?", [b"short.mkv"])
        for key, summary in db.execute("SELECT checksum, summary FROM contents").fetchall():
            wide = (np.frombuffer(summary, np.int8) / np.float32(127)).tobytes()
            db.execute(
                "UPDATE contents SET summary = ?, summary_crc = ? WHERE checksum = ?", [wide, zlib.crc32(wide), key]
            )
        db.executescript("UPDATE files SET stamp = stamp || ' 1 2'; DROP TABLE unchecked; PRAGMA user_version = 0")
    update = opened().update()
    assert (update.encoded, update.kept, update.broken) == (["held.mkv"], ["long.mp4", "short.mkv"], {})
    assert opened().search("red") == library.search("red")


def test_previews_have_a_cap_and_expire(opened, videos, monkeypatch):
    write_scenes(videos / "other.mkv", [("red", 3)])
    library = opened()
    library.update()
    first, second = map(library.preview, ["short.mkv", "other.mkv"])
    assert first.exists() and second.exists()
    monkeypatch.setattr(store, "PREVIEW_BYTES", 1)
    assert library.preview("short.mkv").exists() and not second.exists()
    os.utime(first, (time.time() - 8 * 86_400, time.time()))
    library.update()
    assert not first.exists()


def test_a_half_done_extraction_of_version_0_2_goes_on_with_its_own_encoder(videos, encoder, tmp_path, frames):
    part = tmp_path / "f.h5.parts" / "long.hdf5"
    write_features(part, Extractor(encoder, 2.0).description, {})
    with h5py.File(part, "r+") as file:
        file["long"] = np.ones((200, 4))
        file["long"].attrs.update(duration=100, source_sha256=checksum(videos / "long.mp4"))
    assert extract(videos, tmp_path / "f.h5", index=tmp_path / "index") == (["short"], ["long"], [])
    with h5py.File(tmp_path / "f.h5") as file:
        assert (len(file["long"]), len(file["short"]), len(frames)) == (200, 6, 6)
    assert not (tmp_path / "f.h5.parts").exists()


def test_batches_are_filled_across_videos(opened, videos, monkeypatch):
    for seconds in (1, 2, 4, 6):
        write_scenes(videos / f"{seconds}.mp4", [("green", seconds)])
    sizes, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, batch: (sizes.append(len(batch)), encode(self, batch))[1])
    opened().update()
    assert sizes == [8] * 15  # for 116 frames


def command(*words):
    return [sys.executable, "-m", "caem_jax.main", *map(str, words)]


@pytest.mark.slow
def test_a_kill_inside_a_video_loses_no_rows(opened, videos, encoder, tmp_path, frames, monkeypatch):
    script = (
        "import os, sys; from caem_jax import VideoLibrary;"
        "VideoLibrary(sys.argv[1], encoder=sys.argv[2], index=sys.argv[3])"
        ".update(lambda p: p.seconds_done > 85 and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, videos, encoder, tmp_path / "index"]).returncode == -9
    library, hashed = opened(), []
    monkeypatch.setattr(encoding, "checksum", lambda file: (hashed.append(os.path.basename(file)), checksum(file))[1])
    library.update()
    assert hashed == ["short.mkv"] and len(frames) == 1 + 12 + 3 and rows(library) == in_one_pass(opened)


@pytest.mark.slow
def test_two_devices_give_the_rows_of_one(opened, videos, encoder, tmp_path):
    words = command("index", f"--videos={videos}", f"--encoder={encoder}", f"--index={tmp_path / 'index'}")
    subprocess.run(words, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True)
    single = np.frombuffer(in_one_pass(opened)["long.mp4"][1], np.float32)
    np.testing.assert_allclose(opened().rows("long.mp4").ravel(), single, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["index", "extract"])
def test_two_processes_give_the_index_of_one(name, opened, videos, encoder, tmp_path, write, frames):
    write("videos/bad.mp4", "no video")
    write_scenes(videos / "other.mp4", [("green", 40)])
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    words = command(name, f"--videos={videos}", f"--encoder={encoder}", f"--index={tmp_path / 'index'}", *cluster)
    words += [f"--output={tmp_path / 'f.h5'}"] if name == "extract" else []
    processes = [subprocess.Popen([*words, f"--process_id={n}"], stdout=subprocess.PIPE, text=True) for n in (0, 1)]
    first, second = (process.communicate(timeout=300)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert " 3 e" in first and ", 1 " in first and second == ""
    library = opened()
    assert not library.update().encoded and not frames and rows(library) == in_one_pass(opened)
