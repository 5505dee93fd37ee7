"""Times transcribing and counts its wrong words.

    python -m caem_jax.profiling.speech_speed --videos=tests/fixtures/speech

It takes the videos that have a NAME.srt beside them, which says what is right.
Loading the model is left out, and decoding the sound is counted.
"""

import argparse
import re
import time

from caem_jax.profiling import inputs
from caem_jax.search import DEFAULT_TRANSCRIBER
from caem_jax.search.index.video_files import folder_of, videos_path, videos_under
from caem_jax.search.speech.transcriber import Transcriber
from caem_jax.video.source import stated_duration
from caem_jax.video.subtitles import read_file


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def word_errors(said: str, written: str) -> int:
    """The fewest words to replace, add or drop. Case and punctuation do not count."""
    found = words_of(written)
    costs = list(range(len(found) + 1))
    for word in words_of(said):
        before = costs
        costs = [before[0] + 1]
        for place, other in enumerate(found):
            costs.append(min(before[place] + (word != other), before[place + 1] + 1, costs[-1] + 1))
    return costs[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--videos", required=True)
    parser.add_argument("--transcriber", default=DEFAULT_TRANSCRIBER)
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    place = videos_path(args.videos)
    folder = folder_of(place)
    subtitles = {folder / name: (folder / name).with_suffix(".srt") for name in videos_under(place)}
    said = {video: " ".join(cue.text for cue in read_file(path)) for video, path in subtitles.items() if path.exists()}
    if not said:
        parser.error(f"No video in {folder} has a NAME.srt beside it.")
    transcriber = Transcriber(args.transcriber)
    seconds = sum(map(stated_duration, said))
    words = sum(len(words_of(text)) for text in said.values())
    for _ in range(args.turns):
        began = time.perf_counter()
        processor_began = time.process_time()
        written = [" ".join(cue.text for heard in transcriber.transcribe(v) for cue in heard.cues) for v in said]
        taken = time.perf_counter() - began
        processor_time = time.process_time() - processor_began
        errors = sum(map(word_errors, said.values(), written))
        print(
            f"{seconds / taken:.1f} times real time ({seconds:.0f} s of sound in {taken:.1f} s, "
            f"and {processor_time:.1f} CPU seconds), word error rate {errors / words:.1%} of {words}"
        )


if __name__ == "__main__":
    inputs.run(main)
