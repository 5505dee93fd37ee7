import fractions
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

av = pytest.importorskip("av", reason="needs the video extra")

from made_up_videos import write_scenes, write_sound  # noqa: E402
from PIL import Image  # noqa: E402
from tiny_encoders import picture, write_encoder  # noqa: E402

from caem_jax import CaemError  # noqa: E402
from caem_jax.encoders.extractor import Extractor  # noqa: E402
from caem_jax.encoders.loading import load_frame_encoder  # noqa: E402
from caem_jax.search.media import cut  # noqa: E402
from caem_jax.search.media.sound import SoundBuffer, samples_by_track, signals  # noqa: E402
from caem_jax.search.media.timelines import Clip, as_timeline  # noqa: E402
from caem_jax.video import pictures  # noqa: E402
from caem_jax.video.source import sound_only_duration  # noqa: E402

RATE = 16_000
BEEP = [("grey", 1), ("white", 1), ("grey", 1)]


def beeps(video):
    """The seconds at which the sound turns loud or quiet."""
    samples = np.concatenate([*(piece.sum(axis=0) for piece in samples_by_track(video, RATE)[0]), np.zeros(RATE // 10)])
    loud = samples[: len(samples) // 160 * 160].reshape(-1, 160).std(axis=1) > 0.05
    return (np.flatnonzero(np.diff(loud)) + 1) / 100


def test_sound_is_on_the_players_clock_whatever_the_file_counts_from(tmp_path):
    part = write_scenes(tmp_path / "part.ts", BEEP, sound="aac", offset=100)
    assert beeps(part) == pytest.approx([1, 2], abs=0.05)
    (tmp_path / "joined.ts").write_bytes(part.read_bytes() * 2)
    assert beeps(tmp_path / "joined.ts") == pytest.approx([1, 2, 4, 5], abs=0.25)
    assert not samples_by_track(write_scenes(tmp_path / "mute.mp4", BEEP), RATE)


def test_late_sound_and_gaps_are_silence_and_the_centre_channel_is_heard(tmp_path):
    def add_sound(container, _):
        stream = container.add_stream("pcm_s16le", rate=44_100, layout="5.1")
        for second in (2, 5):
            channels = np.zeros((44_100, 6), np.int16)
            channels[:, 2] = 30_000 * np.sin(np.arange(44_100) / 10)
            frame = av.AudioFrame.from_ndarray(channels.reshape(1, -1), "s16", "5.1")
            frame.sample_rate, frame.time_base, frame.pts = 44_100, fractions.Fraction(1, 44_100), second * 44_100
            container.mux(stream.encode(frame))

    video = write_scenes(tmp_path / "gaps.mkv", [("grey", 7)], prepare=add_sound)
    assert beeps(video) == pytest.approx([2, 3, 5, 6], abs=0.02)


@given(st.lists(st.integers(0, 9), max_size=9), st.lists(st.integers(0, 12), max_size=6))
def test_a_tape_gives_the_same_stretches_however_its_sound_comes(sizes, steps):
    sound = np.arange(sum(sizes), dtype=np.float32)[None]
    tape = SoundBuffer(iter(np.split(sound, np.cumsum(sizes, dtype=int), axis=1)))
    for first in np.cumsum(steps, dtype=int).tolist():
        assert tape.stretch(first, 7).tolist() == sound[:, first : first + 7].tolist()


def test_a_channel_is_heard_apart_only_where_the_mix_is_unlike_it():
    voice, music = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 1000)).astype(np.float32)
    for channels in ([voice, voice], [voice, -voice], [0 * voice, voice / 10]):
        (mix,) = signals(np.stack(channels))
        np.testing.assert_allclose(mix, voice / np.abs(voice).max(), atol=1e-6)
    _, *apart = signals(np.stack([voice, music]))
    np.testing.assert_allclose(apart, [voice / np.abs(voice).max(), music / np.abs(music).max()])
    assert signals(np.zeros((2, 9), np.float32)) == signals(np.zeros((2, 0), np.float32)) == []


@pytest.mark.parametrize(("layout", "channel"), [("7.1", 7), ("16 channels", 11)])
def test_every_channel_of_a_wide_track_is_kept(layout, channel, tmp_path):
    channels = np.zeros((av.AudioLayout(layout).nb_channels, RATE))
    channels[channel] = np.sin(np.arange(RATE)) / 2
    (track,) = samples_by_track(write_sound(tmp_path / "wide.wav", channels, layouts=[layout]), RATE)
    np.testing.assert_allclose(np.concatenate(list(track), axis=1), channels, atol=1e-4)


def test_a_file_without_a_picture_is_measured_cut_and_put_on_a_timeline(tmp_path):
    tone = np.sin(np.arange(RATE)) / 2
    file = write_sound(tmp_path / "talk.wav", np.concatenate([0 * tone, 0 * tone, tone, 0 * tone])[None])
    assert sound_only_duration(file) == pytest.approx(4) and cut.plays_in_browsers(file)
    cut.write_clip(file, tmp_path / "clip.mp4", 1.5, 3.5)
    assert beeps(tmp_path / "clip.mp4") == pytest.approx([0.5, 1.5], abs=0.03)
    with pytest.raises(CaemError, match=r"ends at 4\.0 s"):
        cut.write_clip(file, tmp_path / "late.mp4", 5, 6)
    with pytest.raises(CaemError, match="has sound and no picture"):
        cut.thumbnail(file, 1)
    clips = [Clip(file, 2, 3, "a tone")]
    assert " AA   " in as_timeline(clips, ".edl") and 'hasVideo="0" hasAudio="1"' in as_timeline(clips, ".fcpxml")
    tracks = json.loads(as_timeline(clips, ".otio"))["tracks"]["children"]
    assert [track["children"][0]["OTIO_SCHEMA"].split(".")[0] for track in tracks] == ["Gap", "Clip"]


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_as_its_tag_asks(kind):
    stored = Image.new("RGB", (64, 32))
    stored.paste("red", (0, 0, 32, 32))
    tags = Image.Exif()
    tags[0x0112] = 6  # a quarter turn clockwise, so the left comes to the top
    shown = pictures.read_picture(saved(stored, kind, exif=tags))
    assert shown.size == (32, 64) and shown.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "PNG"), (255, 204, 204)),
        (saved(Image.new("P", (2, 2)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (2, 2), 0x4000), "PNG"), (64, 64, 64)),
        (saved(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    ],
    ids=["half clear", "clear palette", "16 bits", "inks"],
)
def test_a_pictures_colours_are_those_on_white(content, colour):
    assert pictures.read_picture(content).getpixel((0, 0)) == colour


def test_what_is_no_picture_is_named(write, tmp_path):
    whole = saved(picture(), "PNG")
    huge = saved(Image.new("1", (9000, 8000)), "PNG")
    for content, message in [(b"words", "not a picture"), (whole[:-500], "damaged"), (huge, "larger than the limit")]:
        with pytest.raises(CaemError, match=f"query.png is {message}"):
            pictures.read_picture(write("query.png", content))
    with pytest.raises(CaemError, match="upload is not a picture"):
        pictures.read_picture(b"", "upload")
    with pytest.raises(CaemError, match=r"no file .*gone\.png"):
        pictures.read_picture(tmp_path / "gone.png")


def test_a_pictures_row_is_that_of_the_same_frame(write, tmp_path):
    folder = str(write_encoder(tmp_path, "clip"))
    frames = load_frame_encoder(folder)
    row = Extractor(folder).picture_row(write("query.png", saved(picture(), "PNG")))
    np.testing.assert_array_equal(row, frames.encode(frames.prepare(picture())[None])[0])
