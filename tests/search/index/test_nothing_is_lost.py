"""Rows and transcripts outlast renames, damage and stops, and what is written of them is whole."""

import contextlib
import json
import logging
import os
import resource
import shutil
import sqlite3
import threading
import time

import h5py
import jax
import numpy as np
import pytest

from caem_jax import CaemError, VideoLibrary, extract, files, index_videos, search_videos

pytest.importorskip("av", reason="needs the video extra")

from made_up_speech import LECTURE, BagOfWords, use_bag_of_words, use_transcriber, write_srt
from made_up_videos import write_scenes

from caem_jax.search.index import encoding

WHISPER = "openai/whisper-base"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    write_scenes(folder / "talk.mp4", [("grey", 16)], sound="aac")
    write_scenes(folder / "cam.mp4", [("grey", 4), ("red", 3), ("grey", 5)])
    write_srt(folder / "cam.srt", [(1, 3, "Chào buổi sáng, Việt Nam")])
    return folder


@pytest.fixture
def videos(recorded, tmp_path, monkeypatch):
    use_bag_of_words(monkeypatch)
    return shutil.copytree(recorded, tmp_path / "videos")


@pytest.fixture
def calls(monkeypatch):
    return use_transcriber(monkeypatch)


@pytest.fixture
def index(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def opened(videos, encoder, index):
    return lambda place=videos, **options: VideoLibrary(place, encoder=encoder, index=index, **options)


@pytest.fixture
def run(caem, videos, encoder, index):
    where = [f"--videos={videos}", f"--encoder={encoder}", f"--index={index}"]
    return lambda name, *words, status=0: caem(name, *where, *words, status=status)


def answers(library):
    library.update()
    library.transcribe()
    return [library.search(query) for query in ("red", "Okonkwo", "the plant feeds", '"buoi sang"')]


def stop_transcribing(library):
    stop = threading.Event()
    library.update(quick=True)
    library.transcribe(lambda progress: progress.seconds_done >= 9 and stop.set(), stop)


def change(index, statement, *values):
    with contextlib.closing(sqlite3.connect(index / "caem-index.sqlite")) as db, db:
        assert db.execute(statement, values).rowcount


def test_a_transcript_and_a_draft_wait_a_month_for_their_video(run, opened, videos, calls, frames, monkeypatch, index):
    run("search", "Okonkwo", "--in=speech", "--transcribe")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 90 * 86_400)
    (videos / "talk.mp4").rename(videos / "week 1.mp4")
    run("search", "red", f"--videos={videos / 'cam.mp4'}")
    frames.clear()
    assert "week 1.mp4  0:00:09.0" in run("search", "Okonkwo", "--in=speech", "--transcribe").out
    assert calls == [(WHISPER, 0)] and not frames
    (videos / "week 1.mp4").unlink()
    opened().update()
    monkeypatch.setattr(time, "time", lambda: now + 121 * 86_400)
    opened().update()
    assert not [*index.glob("transcripts/*"), *index.glob("drafts/*")]


def test_a_whole_transcript_stays_until_another_models_is_whole(opened, calls):
    answers(opened())
    stop_transcribing(library := opened(transcriber="larger"))
    assert library.cues("talk.mp4") == LECTURE
    library.transcribe()
    library.transcribe()
    assert calls == [(WHISPER, 0), ("larger", 0), ("larger", 9)]


def overwrite(pattern, content):
    def harm(index, _):
        assert [file.write_bytes(content) for file in index.glob(pattern)]

    return harm


HARMS = {
    "empty description": overwrite("caem-index.json", b""),
    "nested description": overwrite("caem-index.json", b"[" * 100_000),
    "its copy": overwrite("rows/extractor.json", b"{}"),
    "records of rows": overwrite("rows/*.json", b""),
    "empty catalogue": overwrite("caem-index.sqlite", b""),
    "both catalogues": overwrite("**/*.sqlite", b"x" * 5000),
    "json": lambda index, _: change(index, "UPDATE texts SET tracks = '{' || substr(tracks, 2)"),
    "no text": lambda index, _: change(index, "UPDATE texts SET tracks = CAST(? AS TEXT)", b'["\xff"]'),
    "other track": lambda index, _: change(index, "UPDATE texts SET tracks = '[\"x' || substr(tracks, 4)"),
    "checksum": lambda index, _: change(index, "UPDATE files SET checksum = char(0) || substr(checksum, 2)"),
    "summary": lambda index, _: change(index, "UPDATE contents SET summary = zeroblob(length(summary))"),
    "duration": lambda index, _: change(index, "UPDATE contents SET duration = duration / 2"),
    "said words": lambda index, _: change(index, "UPDATE words_content SET c0 = replace(c0, '4471', '4478')"),
    "their times": lambda index, _: change(index, "UPDATE tracks SET times = zeroblob(length(times))"),
    "a track's name": lambda index, _: change(index, "UPDATE texts SET tracks = replace(tracks, 'cam.', 'cab.')"),
    "full-text index": lambda index, _: change(
        index, "UPDATE words_data SET block = CAST(replace(block, 'uoi', 'uoj') AS BLOB) WHERE instr(block, 'uoi')"
    ),
    "generic vector": lambda index, _: change(
        index, "UPDATE notes SET value = substr(?, 1, length(value)) WHERE name LIKE 'generic%'", b"\xff" * 4000
    ),
    **{
        table: lambda index, spoil, table=table: spoil(index, table)
        for table in ("contents", "files", "notes", "texts", "words_data")
    },
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_costs_no_row_and_no_transcript(harm, opened, index, calls, frames, spoil_table):
    before = answers(opened())
    assert before[1][0].text == LECTURE[2][2] and before[3][0].text == "Chào buổi sáng, Việt Nam"
    HARMS[harm](index, spoil_table)
    frames.clear()
    assert answers(opened()) == before
    assert calls == [(WHISPER, 0)] and not frames


def test_a_damaged_catalogue_is_named_and_other_folders_lose_nothing(
    run, opened, videos, index, calls, frames, spoil_table, monkeypatch
):
    other = write_scenes(videos.with_name("other") / "a.mp4", [("blue", 16)], sound="aac").parent
    before = answers(opened(other))
    spoil_table(index, "texts")
    message = run("search", "red").err
    (aside,) = index.glob("*.damaged")
    assert aside.name in message
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "checksum", None)
        assert opened(other).update().kept == ["a.mp4"]
    spoil_table(index, "files")
    now = time.time()
    for days in (0, 31):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86_400)
        opened().update()
    frames.clear()
    BagOfWords.encoded.clear()
    assert answers(opened(other)) == before
    assert len(calls) == 1 and not frames and LECTURE[1][2] not in BagOfWords.encoded


def test_a_lost_description_lets_no_other_rate_in(opened, index):
    opened().update()
    (index / "caem-index.json").write_text("")
    with pytest.raises(CaemError, match="another encoder or rate"):
        opened(fps=2)


def test_a_damaged_transcript_is_set_aside_and_made_again(run, index, calls):
    run("index", "--transcribe")
    (file,) = index.glob("transcripts/*")
    file.write_text(file.read_text().replace("4471", "44715"))
    message = run("index", "--transcribe").err
    (aside,) = index.glob("transcripts/*.damaged")
    assert aside.name in message and "44715" in aside.read_text() and len(calls) == 2


def test_features_that_do_not_fit_are_refused_and_leave_no_file(videos, encoder, index, tmp_path, monkeypatch):
    whole = tmp_path / "whole.h5"
    extract(videos, whole, encoder=encoder, index=index)
    limits, usual = resource.getrlimit(resource.RLIMIT_FSIZE), files.atomic_local_file

    @contextlib.contextmanager
    def on_a_small_disk(path):
        with usual(path) as partial:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                yield partial
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(files, "atomic_local_file", on_a_small_disk)
    for room in range(whole.stat().st_size - 1, 0, -2000):  # noqa: B007
        with pytest.raises(OSError, match=r"too large.*f\.h5"):
            extract(videos, tmp_path / "out" / "f.h5", encoder=encoder, index=index)
        assert os.listdir(tmp_path / "out") in ([], [".f.h5.lock"])


def test_rows_of_zeros_that_a_full_disk_left_are_written_again(run, tmp_path):
    run("extract", output := f"--output={tmp_path / 'f.h5'}")
    with h5py.File(tmp_path / "f.h5", "r+") as file:
        rows = file["cam"][()]
        file["cam"][5:] = 0
    assert "1 extracted, 1 already there" in run("extract", output).out
    with h5py.File(tmp_path / "f.h5") as file:
        np.testing.assert_array_equal(file["cam"], rows)


def test_features_of_speech_are_whole_and_current_or_left_out(run, opened, videos, calls, tmp_path):
    def extracted(*words):
        message = run("extract", "--in=speech", f"--output={tmp_path / 'f.h5'}", *words).err
        with h5py.File(tmp_path / "f.h5") as file:
            return {name: bool(rows[1:].any(axis=1).all()) for name, rows in file.items()}, message

    stop_transcribing(opened())
    held, message = extracted()
    assert list(held) == ["cam"] and "talk.mp4" in message and "--transcribe" in message
    (videos / "cam.srt").unlink()
    held, message = extracted("--transcribe")
    assert held == {"talk": True} and "cam.mp4" in message


def test_subtitles_models_and_the_index_are_never_outputs(run, opened, videos, encoder, index, tmp_path):
    said = write_srt(videos / "talk.vtt", LECTURE)
    (videos / "cam.srt").rename(linked := tmp_path / "cam.vtt")
    (videos / "cam.vtt").symlink_to(linked)
    (library := opened(videos / "talk.mp4")).update()
    before = said.read_bytes(), linked.read_bytes()
    for words in [
        ["search", "red", f"--videos={videos / 'talk.mp4'}", f"--output={said}"],
        ["search", "red", f"--output={linked}"],
        ["extract", f"--output={said}"],
        ["extract", f"--output={encoder}/tokenizer.json"],
        ["extract", f"--output={index}/caem-index.sqlite"],
    ]:
        assert "an input of this command" in run(*words, "--overwrite", status=2).err
    for write in (library.write_features, lambda path: library.write_clip("talk.mp4", 0, 1, path)):
        with pytest.raises(CaemError, match="an input of this command"):
            write(said)
    assert (said.read_bytes(), linked.read_bytes()) == before
    for _ in range(2):  # Our own results are not its subtitles.
        run("search", "red", f"--videos={videos / 'talk.mp4'}", f"--output={videos / 'talk.red.vtt'}")


def test_index_waits_for_another_process_and_a_search_does_not(run, opened, videos, encoder, index, monkeypatch):
    library = opened()
    with contextlib.ExitStack() as other:
        other.enter_context(files.locked(index / f".{files.digest(str(library.folder))}.lock"))
        message = run("search", "red").err
        assert "0 of 2 videos" in message and "%" not in message
        assert library.update().busy and library.coverage() == (0, 2, 0)
        # The other ends once this one has said that it waits.
        monkeypatch.setattr(logging.getLogger("caem_jax.search.index.indexing"), "info", lambda *_: other.close())
        assert index_videos(videos, encoder=encoder, index=index).encoded == ["cam.mp4", "talk.mp4"]


def test_a_copy_is_indexed_when_its_twin_is_replaced(opened, videos, encoder, tmp_path, monkeypatch):
    shutil.copy(videos / "cam.mp4", videos / "copy.mp4")
    other = write_scenes(tmp_path / "other.mp4", [("blue", 12)])
    usual = encoding.checksum

    def replaced_once_read(file):
        checksum = usual(file)
        if other.exists() and file.endswith("cam.mp4"):
            other.replace(file)
        return checksum

    monkeypatch.setattr(encoding, "checksum", replaced_once_read)
    library = opened()
    update = library.update()
    assert list(update.broken) == ["cam.mp4"] and "copy.mp4" in update.encoded
    assert [(match.video, match.start, match.end) for match in library.search("red", 1)] == [("copy.mp4", 4, 7)]
    assert library.update().encoded == ["cam.mp4"]


@pytest.mark.parametrize("process", [0, 1])
@pytest.mark.parametrize("command", [["index"], ["extract", "--in=speech", "--output=f.h5"]])
def test_no_process_leaves_before_the_transcription_is_over(command, process, run, calls, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run("index")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: process)
    for module in ("index.indexing", "updating"):
        monkeypatch.setattr(f"caem_jax.search.{module}.dealt_out", lambda jobs, *_: contextlib.nullcontext(jobs))
    monkeypatch.setattr("caem_jax.api.videos.wait_for_all_processes", lambda _: calls.append("all meet"))
    run(*command, "--transcribe")
    assert list(dict.fromkeys(calls)) == [(WHISPER, 0), "all meet"][process:] and calls[-1] == "all meet"


def test_the_catalogue_suits_sqlite_3_26(opened, index):
    opened().update()
    assert b"remove_diacritics 2" not in (index / "caem-index.sqlite").read_bytes()


@pytest.mark.parametrize("length", [1e300, 1e-300])
def test_an_absurd_length_is_refused_before_any_work(length, videos, index):
    with pytest.raises(CaemError, match="a length from"):
        search_videos("red", videos, encoder="absent", index=index, length=length)


def test_names_that_are_not_utf_8(caem, videos, encoder, tmp_path, calls):
    odd = os.fsdecode(b"caf\xe9")
    for name in ("talk.mp4", "cam.mp4", "cam.srt"):
        (videos / name).rename(videos / f"{odd}{name}")
    (videos / f"{odd}talk.srt").write_text("1\n00:00:01,000 --> soon\nhello\n")
    where = [f"--videos={videos.rename(tmp_path / odd)}", f"--index={tmp_path / odd}.index", f"--encoder={encoder}"]
    found = json.loads(caem("search", "Okonkwo", "--transcribe", "--json", "--after=2000-01-01", *where).out)
    assert found[0]["video"] == f"{odd}talk.mp4"
    for _ in range(2):
        assert "2 extracted" in caem("extract", "--in=speech", f"--output={tmp_path / 'f.h5'}", *where).out
