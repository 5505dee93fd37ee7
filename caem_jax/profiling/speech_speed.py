"""Times transcribing and counts its wrong words, in turns with transformers on PyTorch if those are installed.

    python -m caem_jax.profiling.speech_speed --videos=tests/fixtures/speech

It takes the videos that have a NAME.srt beside them, which says what is right. Both sides take the likeliest token,
write timestamps and detect the language. Loading and compiling are left out, and decoding the sound is counted.
"""

import argparse
import importlib
import importlib.util
import itertools
import re
import statistics
import time
from collections.abc import Callable

import numpy as np

from caem_jax import files
from caem_jax.encoders import DEFAULT_TRANSCRIBER
from caem_jax.encoders.transcriber import Transcriber
from caem_jax.encoders.whisper import SAMPLE_RATE, WINDOW
from caem_jax.search.video_files import folder_of, videos_path, videos_under
from caem_jax.video.sound import mono_samples
from caem_jax.video.source import stated_duration
from caem_jax.video.subtitles import read_file


def ours(model: str) -> Callable[[files.Path], str]:
    transcriber = Transcriber(model)
    transcriber.decode(np.zeros(SAMPLE_RATE, np.float32))
    return lambda video: " ".join(cue.text for heard in transcriber.transcribe(video) for cue in heard.cues)


def theirs(model: str, dtype: str) -> Callable[[files.Path], str]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    transformers.logging.set_verbosity_error()
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=getattr(torch, dtype))
    processor = transformers.WhisperProcessor.from_pretrained(model)

    def text_of(samples: np.ndarray) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
        inputs = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **whole)
        tokens = network.generate(**inputs.to(network.dtype), return_timestamps=True, task="transcribe")
        return processor.decode(tokens[0], skip_special_tokens=True)

    text_of(np.zeros(SAMPLE_RATE, np.float32))
    return lambda video: text_of(np.concatenate(list(mono_samples(video, SAMPLE_RATE))))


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
    ways = {"caem-jax": ours(args.transcriber)}
    if importlib.util.find_spec("transformers"):
        ways |= {f"transformers in {dtype}": theirs(args.transcriber, dtype) for dtype in ("float32", "bfloat16")}
    times: dict[str, list[float]] = {name: [] for name in ways}
    processor_times = dict.fromkeys(ways, 0.0)
    errors = {}
    for _, name in itertools.product(range(args.turns), ways):
        began = time.perf_counter()
        processor_began = time.process_time()
        written = [ways[name](video) for video in said]
        times[name].append(time.perf_counter() - began)
        processor_times[name] += (time.process_time() - processor_began) / args.turns
        errors[name] = sum(map(word_errors, said.values(), written))
    seconds = sum(map(stated_duration, said))
    words = sum(len(words_of(text)) for text in said.values())
    for name, taken in times.items():
        each = ", ".join(f"{turn:.1f}" for turn in taken)
        print(
            f"{name}: {seconds / statistics.median(taken):.1f} times real time ({seconds:.0f} s of sound in {each} s, "
            f"and {processor_times[name]:.1f} CPU seconds each), word error rate {errors[name] / words:.1%} of {words}"
        )


if __name__ == "__main__":
    main()
