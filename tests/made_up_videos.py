"""Small videos with a visible marker, and a beep, at known times."""

import fractions

import av
import numpy as np
from safetensors.numpy import load_file, save_file
from tiny_encoders import write_clip_with_colours_apart

from caem_jax.encoders.loading import load_frame_encoder, load_text_encoder
from caem_jax.encoders.queries import QueryReader
from caem_jax.encoders.towers import MATCH_LEVELS
from caem_jax.profiling.recorded import WIDTH
from caem_jax.video.decode import FrameReader

RATE, SAMPLE_RATE = 10, 48_000
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "grey": (90, 90, 90), "white": (255,) * 3}


def write_scenes(path, scenes, *, codec="libx264", sound=None, delay=0, offset=0, prepare=None, size=(64, 32), part=2):
    """Shows each (colour, seconds) in turn on the top left quarter of a grey picture, from `delay` seconds on.

    With a `part` of 1 it fills the picture. With a `sound` codec, a beep lasts while the colour is white.
    Every timestamp is moved by `offset` seconds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    colours = [colour for colour, seconds in scenes for _ in range(round(seconds * RATE))]
    with av.open(str(path), "w") as container:
        picture = container.add_stream(codec, rate=RATE, options={"g": "25", "sc_threshold": "1000000000"})
        settings = picture.codec_context
        settings.width, settings.height, settings.bit_rate = *size, 10**6
        settings.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream(sound, rate=SAMPLE_RATE, layout="mono") if sound else None
        if prepare:
            prepare(container, picture)
        for number, colour in enumerate([None] * round(delay * RATE) + colours, round(offset * RATE)):
            if colour:
                pixels = np.full((size[1], size[0], 3), 90, np.uint8)
                pixels[: size[1] // part, : size[0] // part] = COLOURS[colour]
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = number, fractions.Fraction(1, RATE)
                container.mux(picture.encode(frame))
            if audio:
                wave = np.sin(np.arange(SAMPLE_RATE // RATE) * np.pi / 24) * 0.8 * (colour == "white")
                samples = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), "fltp", "mono")
                samples.sample_rate, samples.time_base = SAMPLE_RATE, fractions.Fraction(1, SAMPLE_RATE)
                samples.pts = number * SAMPLE_RATE // RATE
                container.mux(audio.encode(samples))
        for stream in filter(None, (picture, audio)):
            container.mux(stream.encode())
    return path


def colour_of(pixels):
    """The name of the colour in the top left quarter of an RGB picture."""
    found = np.asarray(pixels, float)[len(pixels) // 4, pixels.shape[1] // 4]
    return min(COLOURS | {"black": (0, 0, 0)}, key=lambda name: np.abs(found - COLOURS.get(name, 0)).sum())


def write_colour_encoder(folder, has_level=True):
    """A tiny CLIP folder for which the queries "red", "green" and "blue" match those scenes of `write_scenes`.

    Its weights are random, but for the last projections, which are solved for that. With `has_level`, it bears
    the marks by which the default encoder is known.
    """
    wording = "this is a photo of a {}." if has_level else "{}"
    weights = load_file(write_clip_with_colours_apart(folder, wording) / "model.safetensors")
    if has_level:
        scale, bias = np.array(next(iter(MATCH_LEVELS)), np.float32)[:, None]
        weights |= {"logit_scale": scale, "logit_bias": bias}
        save_file(weights, folder / "model.safetensors")
    text, names = load_text_encoder(str(folder)), ["red", "green", "blue", "grey"]
    queries = np.array([query.direction for query in QueryReader(text).read([*names[:3], "unknown"])])
    answers = np.linalg.pinv(queries).T[:3] * 0.3  # Each has a product with its own query only.
    rows = np.vstack([answers, 0 * answers[0]]) + np.linalg.svd(queries)[2][-1]
    save_file(weights | {"visual_projection.weight": np.eye(WIDTH, dtype=np.float32)}, folder / "model.safetensors")
    sample = write_scenes(folder / "sample.mp4", [(name, 1) for name in names])
    hidden = []
    frames = load_frame_encoder(str(folder))
    for picture in FrameReader(sample, 1).pictures():
        hidden.append(frames.encode(frames.prepare(picture)[None])[0])
    sample.unlink()
    projection = np.ascontiguousarray(np.linalg.lstsq(np.array(hidden), rows)[0].T, np.float32)
    save_file(weights | {"visual_projection.weight": projection}, folder / "model.safetensors")
    return folder


def write_sound(path, *tracks, layouts=None):
    """A file without a picture. Each track is [channels, samples] at 16 kHz."""
    layouts = layouts or [["mono", "stereo"][len(track) - 1] for track in tracks]
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("pcm_s16le", rate=16_000, layout=layout) for layout in layouts]
        for first in range(0, max(track.shape[1] for track in tracks), 4_000):
            for stream, track in zip(streams, tracks, strict=True):
                if (samples := np.int16(32_767 * track[:, first : first + 4_000].T).reshape(1, -1)).size:
                    frame = av.AudioFrame.from_ndarray(samples, "s16", stream.layout.name)
                    frame.sample_rate, frame.pts = 16_000, first
                    container.mux(stream.encode(frame))
    return path
