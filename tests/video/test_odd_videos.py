"""Times are the player's times: each odd file has a white marker at a known time, and it must be found there."""

import fractions
import io
import itertools

import numpy as np
import pytest

from caem_jax import CaemError
from caem_jax.search.media.cut import plays_in_browsers, thumbnail, write_clip
from caem_jax.video.decode import FrameReader

av = pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import colour_of, write_scenes  # noqa: E402
from PIL import Image  # noqa: E402

SCENES = [("grey", 6), ("white", 1), ("grey", 3)]


def marker(path, rate=10):
    """When the marker appears and goes, and the video's duration."""
    reader = FrameReader(path, rate)
    white = np.flatnonzero([colour_of(frame) == "white" for frame in reader])
    return white[0] / rate, (white[-1] + 1) / rate, reader.duration


def beep(path):
    with av.open(str(path)) as container:
        loud = [
            f.time + np.flatnonzero(abs(f.to_ndarray()[0]) > 0.3) / f.sample_rate for f in container.decode(audio=0)
        ]
    return np.concatenate(loud)[[0, -1]].tolist()


def joined(folder):
    parts = [write_scenes(folder / f"{n}.ts", s, sound="mp2") for n, s in enumerate([[("grey", 4)], SCENES])]
    (folder / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    return folder / "joined.ts"


ODD = {
    "plain": (lambda folder: write_scenes(folder / "a.mp4", SCENES, sound="aac"), 6),
    "late picture, mkv": (lambda folder: write_scenes(folder / "a.mkv", SCENES, sound="mp2", delay=3), 9),
    "late picture, mp4": (lambda folder: write_scenes(folder / "a.mp4", SCENES, sound="aac", delay=3), 9),
    "clock starts at 100 s": (lambda folder: write_scenes(folder / "a.mkv", SCENES, sound="mp2", offset=100), 6),
    "avi": (lambda folder: write_scenes(folder / "a.avi", SCENES, codec="mpeg4", sound="mp2"), 6),
    "joined": (joined, 10),
}


@pytest.mark.parametrize("kind", ODD)
def test_frames_thumbnails_and_clips_agree_with_a_player(kind, tmp_path):
    make, at = ODD[kind]
    video, slack = make(tmp_path), 0.21 if kind == "joined" else 0.01  # A join waits for the longer stream.
    assert marker(video) == pytest.approx((at, at + 1, at + 4), abs=max(slack, 0.05))
    pictures = [np.asarray(Image.open(io.BytesIO(thumbnail(video, at + late)))) for late in (-0.3, 0.5, 1.3, 99)]
    assert [colour_of(picture) for picture in pictures] == ["grey", "white", "grey", "grey"]
    write_clip(video, clip := tmp_path / "clip.mp4", at - 0.75, at + 2)
    assert marker(clip, rate=100) == pytest.approx((0.75, 1.75, 2.75), abs=slack + 0.02)
    assert beep(clip) == pytest.approx(marker(clip, rate=100)[:2], abs=0.05)
    assert plays_in_browsers(clip) and plays_in_browsers(video) == (video.suffix == ".mp4")


def test_a_picture_is_black_until_it_starts(tmp_path):
    video = write_scenes(tmp_path / "a.mkv", [("white", 2)], sound="mp2", delay=3)
    assert [colour_of(frame) for frame in FrameReader(video, 1)] == ["black"] * 3 + ["white"] * 2


def test_an_avi_with_reordered_frames_keeps_them_all(tmp_path):
    video = write_scenes(tmp_path / "a.avi", SCENES)
    assert marker(video) == pytest.approx((6, 7, 10), abs=0.21)
    write_clip(video, tmp_path / "all.mp4")
    with av.open(str(tmp_path / "all.mp4")) as container:
        assert container.streams.video[0].frames == 100


@pytest.mark.parametrize("suffix", [".mkv", ".avi", ".mp4"])
def test_a_file_cut_in_half_is_named(suffix, tmp_path):
    def index_first(container, _):
        container.container_options["movflags"] = "+faststart"

    video = write_scenes(tmp_path / f"a{suffix}", SCENES, codec="mjpeg", prepare=index_first)
    assert marker(video) == pytest.approx((6, 7, 10))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with pytest.raises(CaemError, match=r"cut short: it ends after [345]\.\d of 10\.0 s"):
        marker(video)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.mp4", "libx264"), ("a.wmv", "wmv2")])
def test_the_last_frame_is_held_while_the_sound_goes_on(name, codec, tmp_path):
    video = write_scenes(tmp_path / name, [("grey", 1), ("white", 1), (None, 8)], codec=codec, sound="mp2")
    assert marker(video) == pytest.approx((1, 10, 10), abs=0.11)
    write_clip(video, tmp_path / "clip.mp4", 0.5, 6)
    assert marker(tmp_path / "clip.mp4") == pytest.approx((0.5, 5.5, 5.5), abs=0.11)


def test_a_latin_1_title_is_read(tmp_path):
    video = write_scenes(
        tmp_path / "a.avi", SCENES, codec="mpeg4", prepare=lambda c, _: c.metadata.update(title="cafX")
    )
    video.write_bytes(video.read_bytes().replace(b"cafX", b"caf\xe9"))
    assert marker(video) == pytest.approx((6, 7, 10))


def test_one_corrupt_packet_is_skipped_with_a_note(tmp_path, caplog):
    video = write_scenes(tmp_path / "a.mp4", SCENES)
    with av.open(str(video)) as container:
        place, size = [(packet.pos, packet.size) for packet in container.demux()][12]
    content = bytearray(video.read_bytes())
    content[place : place + size] = b"\xff" * size
    video.write_bytes(content)
    assert marker(video) == pytest.approx((6, 7, 10)) and "skipped 1 damaged" in caplog.text


@pytest.mark.parametrize(
    ("degrees", "hflip", "vflip", "corner"),
    [(0, True, False, (0, 1)), (0, False, True, (1, 0)), (90, True, False, (1, 1)), (90, False, False, (1, 0))],
)
def test_a_display_matrix_is_followed(degrees, hflip, vflip, corner, tmp_path):
    """The top left quarter is turned counterclockwise, and then mirrored."""
    video = write_scenes(
        tmp_path / "a.mp4", [("white", 1)], prepare=lambda _, s: s.set_display_rotation(degrees, hflip, vflip)
    )
    write_clip(video, tmp_path / "clip.mp4")
    for path in (video, tmp_path / "clip.mp4"):
        (frame,) = FrameReader(path, 1, height=64)
        assert frame.shape[1] == (32 if degrees else 128)
        quarters = frame.reshape(2, 32, 2, -1).mean(axis=(1, 3))
        assert np.unravel_index(quarters.argmax(), (2, 2)) == corner


def test_a_clip_keeps_its_colours_and_shrinks_to_even_sides(tmp_path):
    video = write_scenes(tmp_path / "a.avi", [("green", 1)], codec="mjpeg", size=(75, 45))
    write_clip(video, tmp_path / "clip.mp4", max_height=31)
    with av.open(str(tmp_path / "clip.mp4")) as container:
        pixels = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert pixels.shape == (32, 52, 3)
    np.testing.assert_allclose([pixels[4, 4], pixels[-4, -4]], [(0, 255, 0), (90, 90, 90)], atol=6)


def test_a_clip_past_the_end_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(CaemError, match=r"ends at 10\.0 s"):
        write_clip(write_scenes(tmp_path / "a.mp4", SCENES), tmp_path / "clip.mp4", 11, 12)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_a_folder_is_no_video(tmp_path):
    with pytest.raises(CaemError, match=r"is a folder\. Give one video file"):
        marker(tmp_path)


def write_frames_at(path, times, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, width=16, height=16)
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts = round(time * rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("seconds", [5, 20])
def test_a_slideshow_with_reordered_frames_lasts_to_its_end_in_both_passes(suffix, seconds, tmp_path):
    video = write_frames_at(tmp_path / f"a{suffix}", range(0, 60, seconds), fractions.Fraction(1, seconds))
    sparse, full = FrameReader(video, 1), FrameReader(video, 1)
    assert list(sparse.sparse_pictures(60)) and len(list(full.pictures())) == 60
    assert (sparse.duration, full.duration) == (60, 60)


@pytest.mark.parametrize(("suffix", "rate"), [(".mkv", 5), (".mov", 1)])
def test_a_clock_that_jumps_by_days_is_refused_at_the_jump_and_a_nights_rest_is_not(suffix, rate, tmp_path):
    def resting(hours):
        times = [*range(10), *range(hours * 3600 + 10, hours * 3600 + 20)]
        return FrameReader(write_frames_at(tmp_path / f"{hours}{suffix}", times, rate), 1)

    for pictures in (resting(30).pictures(), resting(30).sparse_pictures(8)):
        with pytest.raises(CaemError, match=r"has a clock that jumps by 30 hours after \d+\.\d s\. Cut it in two"):
            list(itertools.islice(pictures, 20))
    night = resting(10)
    assert list(night.sparse_pictures(36_000)) and night.duration == pytest.approx(36_020, abs=1)
