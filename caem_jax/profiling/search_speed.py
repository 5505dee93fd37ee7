"""Times queries over an index of made-up rows, with a real text encoder.

    python -m caem_jax.profiling.search_speed --hours=100 --minutes_each=10

The index is written to a temporary folder. With the default encoder it takes 12 MB for each hour, and 6 more
with --speech.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from caem_jax import files
from caem_jax.encoders.pretrained import DEFAULT_ENCODER
from caem_jax.encoders.queries import QueryReader
from caem_jax.readers.cues import Cue
from caem_jax.search.index.location import open_index
from caem_jax.search.index.synthetic import add_random_rows, make_up_index
from caem_jax.search.library import VideoLibrary
from caem_jax.search.query.speech import SpeechSearch
from caem_jax.search.speech.transcripts import text_stamp

# Of eight words, with four or five things to check. The first loads the encoder.
QUERIES = (
    *("a woman is slicing bread in the kitchen", "a small dog runs along a sandy beach"),
    *("two men are playing chess in a park", "a child is riding on a red bicycle"),
    *("the band is playing on a dark stage", "a white car drives slowly past the house"),
    *("a cat is sleeping on the green sofa", "some people are walking through the deep snow"),
)


def plant_matches(folder: files.Path, index: files.Path, seconds: int) -> None:
    """One video shows each query in turn, so that its words are checked."""
    store, extractor = open_index(index, None, None)
    rows = np.stack([query.direction for query in QueryReader(extractor.text_encoder()).read(QUERIES)])
    first, *_ = store.entries(os.path.realpath(folder)).values()
    store.add(first.checksum or "", [rows[np.arange(seconds) * len(rows) // seconds]], seconds)


def make_up_speech(folder: files.Path, index: files.Path, seconds: int) -> None:
    """Each video gets 150 words a minute, as often as Zipf's law has them, and random rows for them."""
    store, _ = open_index(index, None, None)
    speech = SpeechSearch(store, os.path.realpath(folder), None)
    meaning = speech.required()
    random = np.random.default_rng(0)
    for path, entry in store.entries(os.path.realpath(folder)).items():
        words = random.zipf(1.2, (seconds // 4, 10)).tolist()
        cues = [Cue(4 * n, 4 * n + 4, " ".join(map(str, line))) for n, line in enumerate(words)]
        speech.tracks.record(path, text_stamp(entry.checksum or "", None, []), seconds, {"made up": cues}, {}, False)
    for track in speech.tracks.prune():
        add_random_rows(meaning.store, track, seconds, meaning.extractor.tower.width)


def _timed(work: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """Seconds on the clock, and CPU seconds of all threads and children."""
    wall = time.perf_counter()
    cpu = sum(os.times()[:4])
    work(*arguments)
    return time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def _show(name: str, times: list[tuple[float, float]]) -> None:
    wall, cpu = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"{name}: {wall:.2f} s, {cpu:.2f} CPU s (medians of {len(times)}), and at most {max(times)[0]:.2f} s",
        flush=True,
    )


def _time_searches(folder: files.Path, index: files.Path) -> None:
    library = VideoLibrary(folder, index=index)
    library.search(QUERIES[0])
    _show("A query", [_timed(library.search, query) for query in QUERIES[1:]])
    del library
    gc.collect()  # The command needs the memory.
    command = [sys.executable, "-m", "caem_jax.main", "search", QUERIES[0], f"--videos={folder}", f"--index={index}"]
    runs = [_timed(subprocess.check_output, command) for _ in range(4)]
    _show("A whole command", runs[1:])  # The first fills the cache of compiled programs.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hours", type=float, default=100)
    parser.add_argument("--minutes_each", type=float, default=10)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--speech", action="store_true", help="Then time it again with a track of text.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = files.absolute(temporary) / "videos"
        index = files.absolute(temporary) / "index"
        videos = round(args.hours * 60 / args.minutes_each)
        make_up_index(folder, index, args.encoder, videos, round(args.minutes_each * 60))
        plant_matches(folder, index, round(args.minutes_each * 60))
        print(f"{args.hours:g} hours of made-up rows in {videos:,} videos", flush=True)
        _time_searches(folder, index)
        if args.speech:
            make_up_speech(folder, index, round(args.minutes_each * 60))
            print("With made-up speech too", flush=True)
            _time_searches(folder, index)


if __name__ == "__main__":
    main()
