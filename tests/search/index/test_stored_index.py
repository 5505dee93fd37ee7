"""An index of made-up videos, as version 0.3 left it in /tmp/caem/search. The fixture never changes."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
from helpers import FIXTURES

from caem_jax import VideoLibrary

pytest.importorskip("av", reason="needs the video extra")

from made_up_speech import LECTURE, BagOfWords, use_bag_of_words, use_transcriber

from caem_jax.search.index.video_files import stamp_of

RECORDED = FIXTURES / "release_0_3" / "search"
ENCODER = str(FIXTURES / "format_2" / "encoder")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy, as if it had been written here."""
    use_bag_of_words(monkeypatch)
    folder = shutil.copytree(RECORDED, tmp_path.resolve() / "stored")
    with contextlib.closing(sqlite3.connect(folder / "index" / "caem-index.sqlite")) as db, db:
        for table in ("files", "texts"):
            db.execute(f"UPDATE {table} SET folder = ?", [bytes(folder / "videos")])
        for video in (folder / "videos").glob("*.mp4"):
            db.execute("UPDATE files SET stamp = ? WHERE path = ?", [stamp_of(video), video.name.encode()])
    return folder


def opened(stored, index="index"):
    return VideoLibrary(stored / "videos", encoder=ENCODER, index=stored / index, dtype="float32")


def spans(library, query, **options):
    return [(match.video, match.start, match.end) for match in library.search(query, 1, **options)]


@pytest.mark.skipif(sqlite3.sqlite_version_info < (3, 27), reason="there its text is back only after an update")
def test_it_answers_as_it_did(stored, frames):
    library = opened(stored)
    assert library.coverage() == (4, 1, pytest.approx(0.7678, abs=1e-4))  # The refused file waits for another try.
    assert (library.cues("heard.mp4"), library.cues("part heard.mp4")) == (LECTURE, LECTURE[:2])
    assert spans(library, "blue") == [("subtitled.mp4", 4, 7)]
    assert spans(library, '"creme brulee"') == [("subtitled.mp4", 1, 3)]
    assert 0.9 < library.search("Okonkwo", 1, in_="speech")[0].score < 0.95
    assert not frames


@pytest.mark.parametrize("damaged", [None, "words_data", "files"])
def test_it_goes_on_from_where_it_was(stored, frames, monkeypatch, spoil_table, damaged):
    if damaged:
        spoil_table(stored / "index", damaged)
    calls = use_transcriber(monkeypatch)
    library = opened(stored)
    update = library.update()
    assert (update.encoded, list(update.broken)) == (["long.mp4"], ["refused.mp4"])
    assert str(stored) in update.broken["refused.mp4"], "what an earlier release refused is tried again"
    assert len(frames) == 1 + 36 - 16 and BagOfWords.encoded == []  # The last of the 16 that were done is the first.
    assert spans(library, '"creme brulee"') == [("subtitled.mp4", 1, 3)]
    assert library.transcribe() == {} and calls == [("openai/whisper-base", 9)]
    assert library.cues("heard.mp4") == library.cues("part heard.mp4") == LECTURE
    anew = opened(stored, "another")
    anew.update()
    for video in anew.videos():
        np.testing.assert_allclose(library.rows(video.path), anew.rows(video.path), atol=1e-3)


def test_without_its_description_the_rows_are_set_aside_and_the_transcripts_stay(stored):
    (stored / "index" / "caem-index.json").write_text("")
    library = opened(stored)
    assert len(library.update().encoded) == 4 and library.cues("heard.mp4") == LECTURE
    assert len(list((stored / "index").glob("rows.*.damaged/*.f32"))) == 3
