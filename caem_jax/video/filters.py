"""FFmpeg's filters for what scaling alone gets wrong: high dynamic range, rare colour spaces and interlacing."""

import collections
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from caem_jax.errors import import_extra

# These numbers are those of ITU-T H.273.
HDR_TRANSFERS = (16, 18)  # PQ and HLG
_RESERVED_MATRIX = 3
_RARE_MATRICES = (8, 10)  # YCgCo, and BT.2020 with constant luminance
_FIRST_UNKNOWN_MATRIX = 11  # ICtCp is among those from here on.
_UNSPECIFIED = 2

# This intent keeps paper white as white, where "perceptual" dims it to 200 of 255.
_TONE_MAPPING = "scale=out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
_NEW_MATRIX = "colorspace=all=bt709:iprimaries=bt709:itrc=bt709"
_LOCK = threading.Lock()  # Threads share the graphs.


def colour_filter(frame: Any) -> str:
    """The filter that gives the frame ordinary colours, or "" if it has them."""
    if frame.colorspace == _RESERVED_MATRIX:
        frame.colorspace = _UNSPECIFIED
    if frame.colorspace in _RARE_MATRICES:
        return _NEW_MATRIX
    return _TONE_MAPPING if frame.color_trc in HDR_TRANSFERS or frame.colorspace >= _FIRST_UNKNOWN_MATRIX else ""


def as_image(frame: Any, width: int, height: int) -> Any:
    """A `PIL.Image` of that size, in ordinary colours."""
    if frame.colorspace >= _FIRST_UNKNOWN_MATRIX:
        raise ValueError("its colours are stored as ICtCp or the like, which FFmpeg cannot convert")
    step = colour_filter(frame)
    if not step:
        return frame.to_image(width=width, height=height)
    scaled = f"scale={width}:{height}"
    steps = (scaled, step) if step == _TONE_MAPPING else (step, scaled)  # Tone mapping is slow at full size.
    with _LOCK:
        graph = _kept_graph(_buffer_for(frame), frame.color_trc, frame.color_primaries, *steps, "format=rgb24")
        graph.push(frame)
        return graph.pull().to_image()


def deinterlaced(frames: Iterable[tuple[float, Any]]) -> Iterator[tuple[float, Any]]:
    """The same timed frames, with the pictures made progressive from the first interlaced one on. Sound passes."""
    av = import_extra("av", "video", "Reading video")
    times: collections.deque[tuple[float, int]] = collections.deque()
    graph = None
    kind = ""

    def pushed(frame: Any) -> Iterator[tuple[float, Any]]:
        if graph:
            graph.push(frame)
            while len(times) > (frame is not None):  # The filter looks one frame ahead.
                time, duration = times.popleft()
                progressive = graph.pull()
                progressive.duration = duration  # The filter counts in half ticks.
                yield time, progressive

    for number, (time, frame) in enumerate(frames):
        if not isinstance(frame, av.VideoFrame) or not (graph or frame.interlaced_frame):
            yield time, frame
            continue
        if _buffer_for(frame) != kind:
            yield from pushed(None)
            kind = _buffer_for(frame)
            graph = _graph(kind, "bwdif=mode=send_frame:deint=interlaced")
        times.append((time, frame.duration))
        frame.pts = number
        yield from pushed(frame)
    yield from pushed(None)


def _buffer_for(frame: Any) -> str:
    return (
        f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _graph(*steps: str) -> Any:
    graph = import_extra("av.filter", "video", "Reading video").Graph()
    nodes = [graph.add(*step.split("=", 1)) for step in (*steps, "buffersink")]
    graph.link_nodes(*nodes).configure()
    return graph


@functools.lru_cache(maxsize=8)
def _kept_graph(buffer: str, transfer: int, primaries: int, *steps: str) -> Any:
    """Tone mapping takes seconds to build its table, which depends on the `transfer` and the `primaries`."""
    return _graph(buffer, *steps)
