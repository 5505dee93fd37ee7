"""Files as cameras, phones and recorders write them. The ffmpeg program makes them, and says what is right."""

import shlex
import shutil
import subprocess

import numpy as np
import pytest

from caem_jax import CaemError
from caem_jax.search.media.cut import write_clip
from caem_jax.video.decode import FrameReader

av = pytest.importorskip("av", reason="needs the video extra")
pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")

# Black for two seconds, and then white for one.
PICTURE = "-f lavfi -i color=black:s=64x48:r=10:d=3,drawbox=c=white:t=fill:enable=\"'gte(t,2)'\""
TONE = "-f lavfi -i aevalsrc=0.9*sin(2*PI*440*t):s=48000:d=3"


@pytest.fixture
def ffmpeg(tmp_path):
    def run(options, name):
        subprocess.run(["ffmpeg", "-v", "error", *shlex.split(options), name], cwd=tmp_path, check=True)
        return tmp_path / name

    return run


def brightness(video):
    return [round(frame.mean() / 255) for frame in FrameReader(video, 1)]


def clip_of(video):
    write_clip(video, clip := video.with_name("clip.mp4"))
    return clip


def peak(video):
    with av.open(str(video)) as container:
        return max(abs(frame.to_ndarray()).max() for frame in container.decode(audio=0))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("-vf noise=alls=9:allf=t:enable=floor(t/2) -c:v libtheora", "repeats.ogv"),
        ("-colorspace ycgco", "ycgco.mp4"),
        ("-colorspace bt2020c", "constant_luminance.mp4"),
        ("-r 25", "raw.h264"),
        ("-r 25 -c:v mpeg2video -f vob", "camera.MOD"),
    ],
)
def test_it_is_read_and_cut(ffmpeg, options, name):
    video = ffmpeg(f"{PICTURE} {options}", name)
    assert brightness(video) == brightness(clip_of(video)) == [0, 0, 1]


def test_colours_that_ffmpeg_cannot_convert_get_a_true_message(ffmpeg):
    with pytest.raises(CaemError, match="stored as ICtCp"):
        brightness(ffmpeg(f"{PICTURE} -colorspace ictcp", "a.mp4"))


def test_a_stream_that_was_joined_late_is_not_cut_short(ffmpeg, tmp_path):
    segments = "-g 10 -sc_threshold 0 -f hls -hls_time 1 -hls_list_size 0 -hls_segment_type fmp4"
    ffmpeg(f"{PICTURE},tpad=start_duration=6 {segments}", "s.m3u8")
    parts = [tmp_path / name for name in ("init.mp4", "s6.m4s", "s7.m4s", "s8.m4s")]
    (tmp_path / "late.mp4").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert brightness(tmp_path / "late.mp4") == [0, 0, 1]


def test_the_default_tracks_are_taken(ffmpeg):
    tracks = f"-f lavfi -i color=white:s=32x24:d=0.04 {PICTURE} -f lavfi -i anullsrc=d=3 {TONE}"
    defaults = "-disposition:v:0 0 -disposition:v:1 default -disposition:a:0 0 -disposition:a:1 default"
    video = ffmpeg(f"{tracks} -map 0 -map 1 -map 2 -map 3 -c:a aac {defaults}", "a.mkv")
    assert brightness(video) == [0, 0, 1] and peak(clip_of(video)) > 0.5


@pytest.mark.parametrize(
    "sound",
    [
        "-af pan=5.1|FL=c0|FR=c0|FC=c0|BL=c0|BR=c0 -c:a flac",
        "-af pan=4c|c0=c0,channelmap=0|1|2|3:'ambisonic 1' -c:a libopus -mapping_family 2",
    ],
    ids=["surround", "ambisonic"],
)
def test_sound_is_mixed_down_within_full_scale(ffmpeg, sound):
    assert 0.5 < peak(clip_of(ffmpeg(f"{PICTURE} {TONE} {sound}", "a.mkv"))) < 1.1


@pytest.mark.parametrize("transfer", ["smpte2084", pytest.param("arib-std-b67", marks=pytest.mark.slow)])
def test_high_dynamic_range_looks_as_its_ordinary_version(ffmpeg, transfer):
    ordinary = ffmpeg("-f lavfi -i color=0xC04020:s=64x48:r=2:d=1,drawbox=0:0:32:48:white:fill", "sdr.mkv")
    to_hdr = f"zscale=tin=bt709:pin=bt709:min=170m:t={transfer}:p=bt2020:m=bt2020nc:npl=203,format=yuv420p10le"
    tags = f"-colorspace bt2020nc -color_trc {transfer} -color_primaries bt2020"
    video = ffmpeg(f"-i {ordinary.name} -vf {to_hdr} {tags}", "hdr.mkv")
    for path in (video, clip_of(video)):
        (frame,) = FrameReader(path, 1, height=48)
        np.testing.assert_allclose([frame[24, 8], frame[24, 56]], [(255, 255, 255), (192, 64, 32)], atol=14)
    with av.open(str(video.with_name("clip.mp4"))) as container:
        assert container.streams.video[0].codec_context.color_trc == 1


def test_a_clip_is_not_combed(ffmpeg):
    bar = "color=black:s=128x96:r=20:d=1[a];color=white:s=16x96:r=20:d=1[b];[a][b]overlay=x=t*100"
    video = ffmpeg(f"-filter_complex {bar},tinterlace=interleave_top,setfield=tff -flags +ildct+ilme", "a.ts")
    combing = [
        max(np.abs(np.diff(np.asarray(picture, float), axis=0)).mean() for picture in FrameReader(path, 10).pictures())
        for path in (video, clip_of(video))
    ]
    assert combing[0] > 10 > 3 > combing[1] and len(list(FrameReader(video.with_name("clip.mp4"), 10))) == 10


def test_a_picture_that_turns_gets_black_bars(ffmpeg, tmp_path):
    parts = [
        ffmpeg(f"-f lavfi -i color=white:s={size}:r=10:d=1 -c:v libx264", f"{size}.ts") for size in ("64x32", "32x64")
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    *_, turned = FrameReader(clip_of(tmp_path / "both.ts"), 1, height=32)
    assert (turned[16, :, 0] > 128).sum() == 16


def test_wide_pixels_are_stretched(ffmpeg):
    assert next(FrameReader(ffmpeg(f"{PICTURE} -vf setsar=2", "a.mp4"), 1).pictures()).size == (128, 48)
