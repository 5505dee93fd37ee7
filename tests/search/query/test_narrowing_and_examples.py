import datetime
import json
import os

import pytest

from caem_jax import CaemError, VideoLibrary

pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes

from caem_jax.video.decode import FrameReader


def tagged(**tags):
    return lambda container, _: container.metadata.update(tags)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrowed")
    write_scenes(
        folder / "Day 1" / "a [x].mp4",
        [("grey", 4), ("red", 3), ("grey", 5)],
        prepare=tagged(creation_time="2021-03-04T12:00:00Z"),
    )
    write_scenes(folder / "Day 1" / "raw" / "b.mov", [("red", 3), ("grey", 6), ("red", 3), ("grey", 6)])
    write_scenes(folder / "c.mp4", [("grey", 3), ("blue", 5)], prepare=tagged(creation_time="1970-01-01T00:00:01Z"))
    for name, year in (("Day 1/raw/b.mov", 2022), ("c.mp4", 2023)):
        os.utime(folder / name, (0, datetime.datetime(year, 6, 1, 9).timestamp()))
    return folder


@pytest.fixture(scope="module")
def library(videos, encoder, tmp_path_factory):
    library = VideoLibrary(videos, encoder=encoder, index=tmp_path_factory.mktemp("index"))
    library.update()
    return library


@pytest.mark.parametrize(
    ("narrowing", "names"),
    [
        ({"include": "day 1/"}, "ab"),
        ({"include": "a [x].mp4"}, "a"),
        ({"include": ["*.MOV", "c.*"]}, "bc"),
        ({"include": "Day 1", "exclude": "raw"}, "a"),
        ({"after": "2022-06-01"}, "bc"),
        ({"before": datetime.date(2022, 6, 1)}, "a"),
        ({"after": "2021-03-06", "before": "2022-06-01T10:00"}, "b"),
        ({"include": "nothing"}, ""),
    ],
)
def test_a_search_is_narrowed(library, narrowing, names):
    found = {os.path.basename(match.video)[0] for match in library.search("red", 20, **narrowing)}
    assert found == set(names)


def test_only_what_counts_is_indexed_and_one_file_can_be_given(caem, videos, encoder, tmp_path):
    where = [f"--encoder={encoder}", f"--index={tmp_path / 'index'}", "--json"]
    assert json.loads(caem("index", f"--videos={videos}", "--after=2023-01-01", *where).out)["encoded"] == ["c.mp4"]
    assert "No video in" in caem("search", "red", f"--videos={videos}", "--include=z*", *where, status=2).err
    assert "is no date" in caem("search", "red", f"--videos={videos}", "--after=3/4/21", *where, status=2).err
    one = write_scenes(tmp_path / "one.mp4", [("grey", 2), ("red", 4)])
    write_scenes(tmp_path / "other.mp4", [("red", 4)])
    found = json.loads(caem("search", "red", f"--videos={one}", f"--output={tmp_path / 'hits.csv'}", *where).out)
    assert {moment["video"] for moment in found} == {"one.mp4"} and (tmp_path / "hits.csv").exists()


def test_search_by_example(caem, library, videos, encoder, tmp_path):
    list(FrameReader(videos / "c.mp4", 1).pictures())[5].save(tmp_path / "still.png")
    where = [f"--videos={videos}", f"--index={library.index}", "--json"]
    best = json.loads(caem("search", f"--image={tmp_path / 'still.png'}", *where).out)[0]
    assert (best["video"], best["start"], best["end"], best["confident"]) == ("c.mp4", 3, 8, True)
    others = library.search(library.moment("Day 1/raw/b.mov", 0, 3), per_video=1, include="Day 1")
    assert sorted((match.start, match.end) for match in others) == [(4, 7), (9, 12)]
    assert "c.mp4" in caem("search", f"--image={videos / 'c.mp4'}", *where, status=2).err
    with pytest.raises(CaemError, match="The picture"):
        library.picture(b"no picture")
