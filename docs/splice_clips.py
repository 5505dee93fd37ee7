"""Splices pieces of a few clips into short videos whose labels hold by construction.

    python docs/splice_clips.py CLIPS CAPTIONS.csv OUTPUT

CAPTIONS.csv has the columns file and caption. Training videos use the first three quarters of each clip,
and unseen.mp4 only the last quarter.
"""

import csv
import pathlib
import sys

import av
import numpy as np

from caem_jax.video.decode import FrameReader

RATE, SIZE, VIDEOS = 4, (320, 240), 16


def splice(path: pathlib.Path, clips: dict[str, list[np.ndarray]], random: np.random.Generator) -> list[list[object]]:
    """Writes 2 to 5 seconds of each clip in a random order, and returns a row of the table for each."""
    frames: list[np.ndarray] = []
    rows: list[list[object]] = []
    for caption in random.permutation(list(clips)).tolist():
        length = min(RATE * int(random.integers(2, 6)), len(clips[caption]))
        first = random.integers(len(clips[caption]) - length + 1)
        rows.append([path.name, len(frames) / RATE, (len(frames) + length) / RATE, caption])
        frames += clips[caption][first : first + length]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=RATE)
        stream.width, stream.height, stream.bit_rate = *SIZE, 1_000_000
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return rows


def main(folder: pathlib.Path, captions: pathlib.Path, output: pathlib.Path) -> None:
    with captions.open(newline="", encoding="utf-8-sig") as file:
        clips = {row["caption"]: list(FrameReader(folder / row["file"], RATE, SIZE)) for row in csv.DictReader(file)}
    early = {caption: frames[: 3 * len(frames) // 4] for caption, frames in clips.items()}
    late = {caption: frames[len(early[caption]) :] for caption, frames in clips.items()}
    (output / "videos").mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    with (output / "moments.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["video", "start", "end", "query"])
        for number in range(VIDEOS):
            table.writerows(splice(output / "videos" / f"spliced_{number:02}.mp4", early, random))
    for name, start, end, caption in splice(output / "unseen.mp4", late, random):
        print(f"{name}: {start:g} to {end:g} s, {caption}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(pathlib.Path, sys.argv[1:]))
