"""From a video's sound to timed text: which stretches faster-whisper is given, and which of its words are kept."""

import contextlib
import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers.cues import Cue
from caem_jax.search import DEFAULT_TRANSCRIBER
from caem_jax.search.media.sound import SoundBuffer, samples_by_track, signals
from caem_jax.search.speech.whisper import load_whisper, model_folder

SAMPLE_RATE = 16_000
_STRETCH = 180  # the seconds that are held, and heard as one batch
_SLOW_STRETCH = 60  # for the larger models on a CPU, where a kill would lose too much
_LARGE = 200e6  # bytes. whisper-base has 145 MB, and whisper-small 480.
_THRESHOLD = 0.35  # At its usual 0.5, the detector misses the first words after music.
_PAD = 0.8  # seconds after a passage, and twice as many before it, since the detector can clip a word
_LONGEST = 30 - 2 * _PAD  # Whisper hears 30 seconds at once.
_SHORTEST = 20  # seconds of a passage that ends only for its length
_PAUSE = 2.0  # A longer one ends a passage, since the language may change there.
_MOST_MISSED = 0.5  # seconds of speech between two cues
_SLOWEST = 1.0  # tokens a second of speech. Whisper stretches a sentence over speech that it leaves out.
_BRIEFEST = 0.1  # seconds of speech that can hold a word. Over less, Whisper echoes the words before.
_LITTLE_SPEECH = 5  # seconds
_LEAST_TRUST = 0.3

Signal = Float[np.ndarray, " _"]
Span = tuple[float, float]


class TranscribedStretch(NamedTuple):
    """What was said in one stretch, on a player's clock, and the seconds up to which all is transcribed."""

    cues: list[Cue]
    reached: float


class Passage(NamedTuple):
    """Speech that Whisper hears at once: the `spans` that lie close together in one signal, in seconds."""

    signal: Signal
    spans: list[Span]
    start: float
    end: float


class Transcriber:
    """Writes down what is said in a video, on any track or channel.

    Args:
        name: A Whisper model, as transformers or CTranslate2 saves it: its name on the Hugging Face hub, or a folder.
        language: The code of the language that is spoken, such as "de". The default is to detect it in each passage.

    Example:
        cues = [cue for heard in Transcriber().transcribe("talk.mp4") for cue in heard.cues]
    """

    def __init__(self, name: str = DEFAULT_TRANSCRIBER, language: str | None = None) -> None:
        folder = model_folder(name)
        self._model = load_whisper(folder)
        is_slow = self._model.model.device == "cpu" and os.path.getsize(os.path.join(folder, "model.bin")) > _LARGE
        self._stretch = _SLOW_STRETCH if is_slow else _STRETCH
        known = self._model.supported_languages
        if language is not None and language not in known:
            raise CaemError(f"{name} has no language {quoted(language)}. Give one of {', '.join(sorted(known))}.")
        self._language = language
        self._detects = language is None and len(known) > 1

    def transcribe(self, video: files.PathLike, start: float = 0.0) -> Generator[TranscribedStretch, None, None]:
        """Answers after each stretch. To resume, give the last `reached`. The rest is as it would have been."""
        with contextlib.ExitStack() as stack:
            tracks = samples_by_track(video, SAMPLE_RATE)
            tapes = [SoundBuffer(stack.enter_context(contextlib.closing(track))) for track in tracks]
            goes_on = bool(tapes)
            while goes_on:
                held = [tape.stretch(round(start * SAMPLE_RATE), self._stretch * SAMPLE_RATE) for tape in tapes]
                seconds = max(channels.shape[1] for channels in held) / SAMPLE_RATE
                goes_on = seconds == self._stretch
                cues, used = self._hear_stretch(itertools.chain.from_iterable(map(signals, held)), seconds)
                moved = [Cue(round(start + cue.start, 2), round(start + cue.end, 2), cue.text) for cue in cues]
                start += used
                yield TranscribedStretch(moved, start)

    def _hear_stretch(self, signals: Iterable[Signal], used: float) -> tuple[list[Cue], float]:
        """Its cues, and the seconds that they account for. A passage that may go on is left to the next stretch."""
        cues: list[Cue] = []
        for signal in signals:
            # A later signal adds only what is not spoken over an earlier one, as a copy or a dubbed track is.
            taken = [*(cue[:2] for cue in cues), (used, math.inf)]
            spans = [span for span in _speech_in(signal) if _seconds(_within(taken, *span)) < _seconds([span]) / 2]
            passages = _passages(signal, spans)
            if passages and passages[-1].end > self._stretch - _PAUSE:
                used = min(passages.pop().start, used)
            cues += self._hear(passages)
        return sorted(cue for cue in cues if cue.start < used), used

    def _hear(self, passages: Sequence[Passage]) -> list[Cue]:
        """Speech that Whisper leaves out, as it does in a loop or at a change of language, is heard again apart."""
        if not passages:
            return []
        cues = []
        again: list[Passage] = []
        for passage, segments in zip(passages, self._segments(passages), strict=True):
            kept = [cue for segment in segments if (cue := _cue_of(segment, passage))]
            cues += kept
            again += _left_out(passage, kept) if kept else _halves(passage)
        return cues + self._hear(again)

    def _segments(self, passages: Sequence[Passage]) -> list[list[Any]]:
        """The library's segments of each passage, with times from its start."""
        from faster_whisper import BatchedInferencePipeline

        # Each passage lies in its own 30 seconds of one array, so that a segment's `seek` tells whose it is.
        sound = np.zeros((len(passages), 30 * SAMPLE_RATE), np.float32)
        clips = []
        for number, (signal, _, start, end) in enumerate(passages):
            samples = signal[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)][: sound.shape[1]]
            sound[number, : len(samples)] = samples
            clips.append({"start": 30 * number, "end": 30 * number + len(samples) / SAMPLE_RATE})
        segments, _ = BatchedInferencePipeline(self._model).transcribe(
            sound.ravel(),
            language=self._language or "en",  # Any language saves a pass of detection, which `multilingual` repeats.
            multilingual=self._detects,
            clip_timestamps=clips,
            without_timestamps=False,
            beam_size=1,
        )
        found: list[list[Any]] = [[] for _ in passages]
        for segment in segments:
            number = segment.seek // (30 * self._model.frames_per_second)
            segment.start += passages[number].start - 30 * number
            segment.end += passages[number].start - 30 * number
            found[number].append(segment)
        return found


def _speech_in(signal: Signal) -> list[Span]:
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    options = VadOptions(
        _THRESHOLD, _THRESHOLD - 0.05, max_speech_duration_s=_LONGEST, min_silence_duration_ms=160, speech_pad_ms=0
    )
    return [(at["start"] / SAMPLE_RATE, at["end"] / SAMPLE_RATE) for at in get_speech_timestamps(signal, options)]


def _passages(signal: Signal, spans: list[Span]) -> list[Passage]:
    groups: list[list[Span]] = []
    for start, end in spans:
        if not groups or start - groups[-1][-1][1] > _PAUSE:
            groups.append([])
        groups[-1].append((start, end))
        if end - groups[-1][0][0] > _LONGEST and len(groups[-1]) > 1:
            # Whisper drops the words of a sentence that is cut, so the passage ends at its longest late pause.
            full = groups.pop()
            early = sum(span[1] - full[0][0] < _SHORTEST or end - span[1] > _LONGEST for span in full[:-2])
            count = early + _after_longest_pause(full[early:])
            groups += [full[:count], full[count:]]
    return list(_padded(Passage(signal, spans, 0, len(signal) / SAMPLE_RATE), groups))


def _padded(whole: Passage, groups: Sequence[list[Span]]) -> Iterator[Passage]:
    """The passages of these groups of spans. Neighbours share the pause between them."""
    middles = [(before[-1][1] + after[0][0]) / 2 for before, after in itertools.pairwise(groups)]
    for spans, earliest, latest in zip(groups, [whole.start, *middles], [*middles, whole.end], strict=False):
        end = min(spans[-1][1] + _PAD, latest)
        yield Passage(whole.signal, spans, max(spans[0][0] - 2 * _PAD, earliest, end - 30), end)


def _after_longest_pause(spans: Sequence[Span]) -> int:
    return 1 + int(np.argmax([after[0] - before[1] for before, after in itertools.pairwise(spans)]))


def _halves(passage: Passage) -> Iterator[Passage]:
    if len(passage.spans) > 1:
        count = _after_longest_pause(passage.spans)
        yield from _padded(passage, [passage.spans[:count], passage.spans[count:]])


def _left_out(passage: Passage, cues: Sequence[Cue]) -> Iterator[Passage]:
    starts = [passage.start, *(cue.end for cue in cues)]
    ends = [*(cue.start for cue in cues), passage.end]
    for start, end in zip(starts, ends, strict=True):
        spans = _within(passage.spans, start, end)
        if _seconds(spans) > _MOST_MISSED:
            yield from _padded(Passage(passage.signal, spans, start, end), [spans])


def _within(spans: Sequence[Span], start: float, end: float) -> list[Span]:
    cut = [(max(span[0], start), min(span[1], end)) for span in spans]
    return [(first, last) for first, last in cut if first < last]


def _seconds(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def _cue_of(segment: Any, passage: Passage) -> Cue | None:
    """Its text over the speech that it covers, unless it is made up."""
    spans = _within(passage.spans, segment.start, segment.end)
    # Whisper's times often reach a little way into the sentences before and after.
    spans = [span for span in spans if span in passage.spans or span[1] - span[0] > _MOST_MISSED] or spans
    if not _BRIEFEST <= _seconds(spans) <= len(segment.tokens) / _SLOWEST or _is_made_up(segment, passage):
        return None
    return Cue(spans[0][0], spans[-1][1], " ".join(segment.text.split()))


def _is_made_up(segment: Any, passage: Passage) -> bool:
    """Whisper's own limits serve for much speech. They pass most of the few words that are made up for music."""
    if segment.compression_ratio > 2.4 or not any(map(str.isalnum, segment.text)):
        return True
    if _seconds(passage.spans) > _LITTLE_SPEECH:
        return segment.no_speech_prob > 0.6 and segment.avg_logprob < -1
    return (1 - segment.no_speech_prob) * math.exp(segment.avg_logprob) < _LEAST_TRUST
