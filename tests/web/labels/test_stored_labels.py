"""Labels that version 0.3 stored, with their links and their history. The fixture is made up, and is never regenerated.

It began as `FIRST`. Then a label was saved, one edited and one deleted, and those of gone.mp4 were linked to c.mp4.
Another was saved, which a spreadsheet took out again. Last, a.mp4 was renamed to door.mp4.
"""

import pathlib
import shutil

import pytest

from caem_jax import CaemError

pytest.importorskip("fastapi", reason="needs the web extra")

from caem_jax.search.index.ready import IndexedVideo
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.labels.label_file import LabelFile
from caem_jax.web.labels.labelling import LabelService

FIXTURE = pathlib.Path(__file__).parents[2] / "fixtures" / "release_0_3" / "labels"
A, B, C = (letter * 16 for letter in "abc")
FIRST = """video;start;end;query;note
a.mp4;1,5;4;a door opens;checked
b.mp4;2;6;a dog runs;twice
gone.mp4;3;5;rain falls;
gone.mp4;7;9;the rain stops;
"""


def opened(folder, videos):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    indexed = VideoSnapshot([IndexedVideo(footage, path, 100) for path, footage in videos.items()], settled=True)
    return LabelService(LabelFile(folder / "moments.csv"), lambda: indexed)


def test_they_open_whole_and_only_their_links_tell_the_footage(tmp_path):
    labels = opened(tmp_path, {"1.mp4": A, "2.mp4": B, "3.mp4": C})
    listed = labels.all()
    assert [(label.video_id, label.start, label.end, label.query) for label in listed.labels] == [
        (A, 1.5, 4.25, "a door closes"),
        (C, 3, 5, "rain falls"),
        (C, 7, 9, "the rain stops"),
        (A, 10, 12.5, "un café"),
    ]
    removed = [(label.video_id, label.query, label.elsewhere) for label in listed.removed]
    assert removed == [(B, "a cat sits", True), (B, "a dog runs", False)]
    assert "a.mp4 is now door.mp4" in listed.notices[-1].text and not labels.file.warnings()
    labels.restore(listed.removed[1].id)
    assert (tmp_path / "moments.csv").read_bytes().endswith(b"\n2.mp4;2;6;a dog runs;twice\n")


def test_every_change_can_still_be_undone(tmp_path):
    labels = opened(tmp_path, {"door.mp4": A, "b.mp4": B, "c.mp4": C})
    with pytest.raises(CaemError, match="since saving 'a cat sits', so that step was skipped"):
        labels.undo(None)
    assert [labels.undo(None).description for _ in range(4)] == [
        "linking 2 labels to c.mp4",
        "deleting 'a dog runs'",
        "editing 'a door closes'",
        "saving 'un café'",
    ]
    assert (tmp_path / "moments.csv").read_bytes().decode() == FIRST.replace("a.mp4", "door.mp4")
    assert labels.all().last_change is None
