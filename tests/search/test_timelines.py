"""Results as timelines and as cues, read back as an editor or a player would."""

import fractions
import os
import re
import urllib.parse
from xml.etree import ElementTree

import pytest

pytest.importorskip("av", reason="needs the video extra")

import av
import opentimelineio as otio
from made_up_videos import write_scenes

from caem_jax.errors import CaemError
from caem_jax.search import results
from caem_jax.search.matches import Match
from caem_jax.search.timelines import SUFFIXES, Clip, as_timeline
from caem_jax.storage.outputs import claim

NTSC = fractions.Fraction(30_000, 1001)
HOSTILE = 'it\'s <b>"é" & ]]>\n002  AX V C\x00\r* FROM CLIP: x'
AS_TEXT = 'it\'s <b>"é" & ]]> 002 AX V C * FROM CLIP: x'


def write_video(path, rate, timecode):
    """Four seconds of black."""
    with av.open(str(path), "w") as container:
        container.metadata["timecode"] = timecode
        stream = container.add_stream("libx264", rate, width=16, height=16)
        for number in range(round(4 * rate)):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    return {
        "pal": write_video(folder / "it's #1 é.mov", 25, "10:00:00:05"),
        "drop": write_video(folder / "drop.mp4", NTSC, "01:00:59;00"),
        "whole": write_video(folder / "whole.mkv", NTSC, "01:00:59:00"),
        "talk": write_scenes(folder / "talk.mp4", [("white", 4)], sound="aac"),  # 10 a second, and no timecode
    }


def clips_of(videos, *names):
    return [Clip(videos[name], 1, 3, name) for name in names]


def file_of(clip):
    return urllib.parse.unquote(clip.media_reference.target_url.removeprefix("file://"))


def test_otio_keeps_each_files_rate_timecode_and_sound(videos):
    picture, sound = otio.adapters.read_from_string(as_timeline(clips_of(videos, *videos), ".otio")).tracks
    spans = [(c.source_range.start_time.value, c.duration().value, c.duration().rate) for c in picture]
    # 01:00:59:00 is frame 109,770. By then drop-frame timecode has skipped 108 numbers.
    assert spans == [(900_030, 50, 25), (109_692, 60, float(NTSC)), (109_800, 60, float(NTSC)), (10, 20, 10)]
    whole = picture[0].available_range()
    assert (whole.start_time.value, whole.duration.value) == (900_005, 100)
    assert list(map(file_of, picture)) == list(map(str, videos.values()))
    assert [item.schema_name() for item in sound] == ["Gap", "Gap", "Gap", "Clip"]
    assert sound[3].range_in_parent() == picture[3].range_in_parent()


@pytest.mark.parametrize(
    ("name", "rate", "mode", "timecodes"),
    [
        ("pal", 25, "NON-DROP", "10:00:01:05 10:00:03:05 00:00:02:00 00:00:04:00"),
        ("drop", float(NTSC), "DROP", "01:01:00;02 01:01:02;02 00:00:02;00 00:00:04;00"),
        ("whole", 30, "NON-DROP", "01:01:00:00 01:01:02:00 00:00:02:00 00:00:04:00"),
    ],
)
def test_an_edl_has_the_files_timecode(videos, caplog, name, rate, mode, timecodes):
    text = as_timeline(clips_of(videos, name, name), ".edl")
    assert f"\nFCM: {mode} FRAME\n" in text and f"\n002  AX       V     C        {timecodes}\n" in text
    (track,) = otio.adapters.read_from_string(text, "cmx_3600", rate=rate).tracks
    assert [(clip.name, file_of(clip)) for clip in track] == [(videos[name].name, str(videos[name]))] * 2
    assert not caplog.text


def test_an_edl_converts_other_rates_and_says_so(videos, caplog):
    text = as_timeline([Clip(videos["talk"], 0.4, 2, "a"), *clips_of(videos, "pal", "whole")], ".edl")
    assert re.findall(r"(?m)^\d+  AX +(\S+) +C +(\S+) (\S+)", text) == [
        ("AA/V", "00:00:00:10", "00:00:02:00"),
        ("V", "10:00:01:05", "10:00:03:05"),
        ("V", "01:01:00:00", "01:01:02:00"),
    ]
    assert "counts 25 frames a second" in caplog.text
    tracks = otio.adapters.read_from_string(text, "cmx_3600", rate=25).tracks
    assert [(track.name, len(track)) for track in tracks] == [("V", 3), ("A1", 1), ("A2", 1)]


def test_fcpxml_keeps_each_files_rate_and_cuts_between_the_timelines_frames(videos):
    text = as_timeline(clips_of(videos, *videos), ".fcpxml")
    root = ElementTree.fromstring(text)

    def values(tag, name):
        return [element.get(name) for element in root.iter(tag)]

    def seconds(tag, name):
        return [fractions.Fraction(value.removesuffix("s")) for value in values(tag, name)]

    assert values("format", "frameDuration") == ["1/25s", "1/25s", "1001/30000s", "1001/30000s", "1/10s"]
    assert seconds("asset", "start") == [fractions.Fraction("36000.2"), 109_662 / NTSC, 109_770 / NTSC, 0]
    assert seconds("asset-clip", "start") == [fractions.Fraction("36001.2"), 109_692 / NTSC, 109_800 / NTSC, 1]
    assert seconds("asset-clip", "offset") == [0, 2, 4, 6] and seconds("asset-clip", "duration") == [2] * 4
    assert values("asset-clip", "tcFormat") == ["NDF", "DF", "NDF", "NDF"]
    assert values("asset", "hasAudio") == ["0", "0", "0", "1"]
    read = list(otio.adapters.read_from_string(text, "fcpx_xml").find_clips())
    assert list(map(file_of, read)) == list(map(str, videos.values()))
    # The adapter rounds frames down, and so it does 29.97 frames a second.
    assert [read[n].source_range.start_time.value for n in (0, 3)] == pytest.approx([900_030, 10], abs=1)


def test_a_clip_stays_within_its_file_and_lasts_a_frame(videos):
    clips = [Clip(videos["pal"], start, end, "x") for start, end in [(3, 9), (7, 9), (0, 0.001)]]
    read = otio.adapters.read_from_string(as_timeline(clips, ".otio")).tracks[0]
    spans = [(clip.source_range.start_time.value - 900_005, clip.duration().value) for clip in read]
    assert spans == [(75, 25), (99, 1), (0, 1)]


def read_back(path):
    options = {"rate": 25} if path.suffix == ".edl" else {}
    return list(otio.adapters.read_from_file(str(path), **options).find_clips())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_queries_and_spoken_words_stay_text(videos, tmp_path, suffix):
    said = Match("pal", 1, 3, 0.75, "id", source="speech", text=HOSTILE)
    (path,) = results.write_results(tmp_path / f"a{suffix}", {HOSTILE: [said]}, videos.get)
    (clip,) = read_back(path)
    if suffix == ".edl":
        texts = [comment.removeprefix("COMMENT: ") for comment in clip.metadata["cmx_3600"]["comments"]]
    else:
        texts = [clip.name, *(marker.name for marker in clip.markers)]
    assert texts == [AS_TEXT, f"pal, 0.75, said: {AS_TEXT}"] and file_of(clip) == str(videos["pal"])


def claim_all(path, videos=()):
    for file, kind in results.outputs_of(path, videos):
        claim(file, kind)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_timeline_is_replaced_until_someone_edits_it(videos, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    results.write_results(path, {"red": []}, videos.get)
    assert not read_back(path)
    claim_all(path)
    results.write_results(path, {"red": [Match("pal", 1, 3, 0.5, "id")]}, videos.get)
    claim_all(path)
    path.write_text(path.read_text().replace("0.50", "best"))
    with pytest.raises(CaemError, match=r"not a timeline that caem-jax wrote.*--overwrite"):
        claim_all(path)


def cues_for(path, *videos):
    matches = [Match(video, n, n + 1, 0.5, "id", source="speech", text="a <b>") for n, video in enumerate(videos)]
    return results.write_results(path, {"red": matches})


def test_each_video_gets_its_own_cues_and_an_earlier_searchs_go(write, tmp_path):
    path = tmp_path / "found [1].vtt"
    cues_for(tmp_path / "found [1].old.vtt", "a.mp4")
    write("found [1].en.vtt", "WEBVTT\n")
    others = set(os.listdir(tmp_path))
    assert cues_for(path, "a.mp4", "a.mp4") == [path]
    first, second = cues_for(path, "day1/cam.mp4", "b.mp4", "day1/cam.mp4")
    assert set(os.listdir(tmp_path)) == others | {"found [1].day1-cam.vtt", "found [1].b.vtt"}
    assert re.findall(r"00:00:0(\d).000 -->", first.read_text()) == ["0", "2"]
    assert "00:00:01.000 --> 00:00:02.000\nred\nb.mp4, 0.50, said: a &lt;b&gt;\n" in second.read_text()

    alike = cues_for(path, "a.mp4", "A.mkv")
    assert len({file.name.lower() for file in alike}) == 2 and not first.exists()
    alike[0].write_text(alike[0].read_text().replace("red", "rose"))
    claim_all(path, ["A.mkv", "b.mp4"])
    with pytest.raises(CaemError, match=re.escape(alike[0].name)):
        claim_all(path, ["a.mp4"])
    cues_for(path)
    assert set(os.listdir(tmp_path)) == others | {path.name, alike[0].name}
