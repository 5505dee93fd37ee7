"""Times indexing a folder of videos, in turns with ONNX Runtime at one frame a second.

    python -m caem_jax.profiling.index_speed --videos=FOLDER --onnx=vision.onnx

Loading and compiling are left out on both sides, and decoding is counted. The indexes are temporary.
"""

import argparse
import functools
import importlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from caem_jax import files
from caem_jax.encoders.pretrained import DEFAULT_ENCODER
from caem_jax.profiling import inputs
from caem_jax.search.index.encoding import Pass
from caem_jax.search.index.indexing import Indexer
from caem_jax.search.index.location import open_index
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.video_files import videos_path, videos_under
from caem_jax.video.decode import FrameReader
from caem_jax.video.source import stated_duration

BATCH = 8


def ours(folder: files.Path, encoder: str, *passes: Pass) -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as place:
        _, extractor = open_index(files.Path(place), encoder, 1.0)
    first = next(FrameReader(folder / videos_under(folder)[0], 1).pictures())
    list(extractor.encode_all([((None, extractor.prepare(picture)) for picture in [first])]))

    def index() -> None:
        with tempfile.TemporaryDirectory() as place:
            store = IndexStore(files.Path(place), extractor.width, 1.0)
            for which in passes:
                Indexer(str(folder), store, extractor, which=which).run()

    return index


def theirs(folder: files.Path, model: str) -> Callable[[], object]:
    session = importlib.import_module("onnxruntime").InferenceSession(model)
    (pixels,) = session.get_inputs()
    side = pixels.shape[-1]

    def encode(frames: list[np.ndarray]) -> None:
        batch = np.resize(np.stack(frames), (BATCH, side, side, 3)).transpose(0, 3, 1, 2)
        session.run(None, {pixels.name: batch.astype(np.float32) / 127.5 - 1})

    def index() -> None:
        frames = itertools.chain(*(FrameReader(folder / name, 1, (side, side)) for name in videos_under(folder)))
        while batch := list(itertools.islice(frames, BATCH)):
            encode(batch)

    encode([np.zeros((side, side, 3), np.uint8)] * BATCH)
    return index


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--videos", required=True)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--onnx", help="The encoder's vision tower, for batches of 8 frames in float32.")
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    folder = videos_path(args.videos)
    seconds = sum(stated_duration(folder / name) for name in videos_under(folder))
    our_index = functools.partial(ours, folder, args.encoder)
    ways = {
        "The first pass": our_index(Pass.SPARSE, Pass.CLOSER),
        "The full index": our_index(Pass.FULL),
    }
    if args.onnx:
        ways["ONNX Runtime"] = theirs(folder, args.onnx)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _, name in itertools.product(range(args.turns), ways):
        began = time.perf_counter()
        ways[name]()
        times[name].append(time.perf_counter() - began)
    for name, taken in times.items():
        each = ", ".join(f"{turn:.1f}" for turn in taken)
        print(
            f"{name}: {seconds / statistics.median(taken):.1f} times real time ({seconds:.0f} s of video in {each} s)"
        )


if __name__ == "__main__":
    inputs.run(main)
