"""Results as timelines and as cues, read back as an editor or a player would."""

import fractions
import math
import os
import re
import shutil
import urllib.parse
from xml.etree import ElementTree

import pytest

pytest.importorskip("av", reason="needs the video extra")

import av
import hypothesis
import opentimelineio as otio
from hypothesis import strategies as st
from made_up_videos import write_scenes

from caem_jax.errors import CaemError
from caem_jax.search import results
from caem_jax.search.media.timelines import SUFFIXES, Clip, as_timeline
from caem_jax.search.query.matches import Match
from caem_jax.storage.outputs import claim

NTSC = fractions.Fraction(30_000, 1001)
HOSTILE = 'it\'s <b>"é" & ]]>\n002  AX V C\x00\r* FROM CLIP: x'
AS_TEXT = 'it\'s <b>"é" & ]]> 002 AX V C * FROM CLIP: x'


def write_video(path, rate, timecode, frames=None, degrees=0, pixel=1):
    """Black, 32 by 16 pixels as stored, for four seconds. Given its `frames`, only those at its ends are written."""
    with av.open(str(path), "w") as container:
        container.metadata["timecode"] = timecode
        stream = container.add_stream("libx264", rate, width=32, height=16, options={"preset": "ultrafast"})
        stream.codec_context.sample_aspect_ratio = fractions.Fraction(pixel)
        stream.set_display_rotation(degrees)
        for number in [*range(30), frames - 1] if frames else range(round(4 * rate)):
            frame = av.VideoFrame(32, 16, "yuv420p")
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


USUAL = ["24", "25", "30", "50", "60", "24000/1001", "30000/1001", "60000/1001", "2997/100", "2997/125", "2997/50"]
UNUSUAL = ["25/2", "15000/1001", "15/2", "49/2", "10", "1", "48", "120"]
TIMECODES = st.tuples(st.integers(0, 21), st.integers(0, 59), st.integers(1, 59), st.integers(0, 119), st.booleans())


def seconds_in(element, name):
    return fractions.Fraction(element.get(name).removesuffix("s"))


@pytest.mark.parametrize("rate", USUAL + UNUSUAL)
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    timecode=TIMECODES,
    degrees=st.sampled_from([0, 90, 180, 270]),
    pixel=st.sampled_from(["1", "3/2"]),
    start=st.integers(0, 3000),
    length=st.integers(1, 500),
)
@hypothesis.example(timecode=(14, 21, 5, 10, True), degrees=90, pixel="3/2", start=3000, length=25)
def test_each_format_holds_to_the_files_own_frames(tmp_path_factory, rate, timecode, degrees, pixel, start, length):
    """The first frame's number is the one that FFmpeg wrote into the file's timecode track."""
    is_usual, rate = rate in USUAL, fractions.Fraction(rate)
    hours, minutes, seconds, frames, drops = timecode
    base = math.floor(rate + 0.5)
    drops = drops and base % 30 == 0
    text = f"{hours:02}:{minutes:02}:{seconds:02}{';' if drops else ':'}{frames % base:02}"
    path = write_video(tmp_path_factory.mktemp("own") / "a.mov", rate, text, round(3550 * rate), degrees, pixel)
    with av.open(str(path)) as container:
        origin = int.from_bytes(bytes(next(container.demux(container.streams.data[0]))))
    first, stop = round(start * rate), round((start + length) * rate)
    clips = [Clip(path, float(first / rate), float(stop / rate), "x")]

    span = otio.adapters.read_from_string(as_timeline(clips, ".otio")).tracks[0][0].source_range
    assert (span.start_time.value, span.duration.value) == (origin + first, stop - first)
    assert span.duration.rate == pytest.approx(float(rate), rel=1e-12)

    root = ElementTree.fromstring(as_timeline(clips, ".fcpxml"))
    (asset,), (clip,), (timeline, own) = (root.iter(tag) for tag in ("asset", "asset-clip", "format"))
    assert seconds_in(own, "frameDuration") == 1 / rate
    assert (seconds_in(asset, "start"), seconds_in(clip, "start")) == (origin / rate, (origin + first) / rate)
    lasts = seconds_in(clip, "duration") / seconds_in(timeline, "frameDuration")
    assert lasts == (stop - first if is_usual else (stop - first) / rate * 30 // 1)
    assert clip.get("tcFormat") == ("DF" if drops else "NDF")
    shape = (48 if pixel == "3/2" else 32, 16)[:: -1 if degrees % 180 else 1]
    assert {(int(each.get("width")), int(each.get("height"))) for each in (timeline, own)} == {shape}

    edl = as_timeline(clips, ".edl")
    ends = re.search(r"(?m)^001  AX +V +C +(\S+) (\S+)", edl).groups()
    if is_usual:
        assert ("FCM: DROP" in edl) == drops == (";" in ends[0])
        numbers = [otio.opentime.from_timecode(end, base * 1000 / 1001 if drops else base).value for end in ends]
        assert numbers == [origin + first, origin + stop]
    else:
        opening = 3600 * hours + 60 * minutes + seconds + frames % base / base
        times = [otio.opentime.from_timecode(end, 30).to_seconds() for end in ends]
        assert times == pytest.approx([opening + first / rate, opening + stop / rate], abs=1 / 30)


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
    with pytest.raises(CaemError, match=r"not a timeline that caem-jax wrote.*overwrite=True"):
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


@pytest.mark.parametrize("suffix", [".csv", ".vtt", *SUFFIXES])
def test_a_name_that_is_not_utf_8_is_spelt_out_and_the_next_run_replaces_the_file(videos, tmp_path, suffix):
    name = os.fsdecode(b"caf\xe9.mov")
    shutil.copy(videos["pal"], tmp_path / name)
    answers = {os.fsdecode(b"th\xe9"): [Match(name, 1, 3, 0.5, "id")]}
    (path,) = results.write_results(tmp_path / f"a{suffix}", answers, tmp_path.joinpath)
    claim_all(path)
    assert "caf\\xe9.mov" in path.read_text().replace("\\\\", "\\")
    assert suffix not in SUFFIXES or "/caf%E9.mov" in path.read_text()
