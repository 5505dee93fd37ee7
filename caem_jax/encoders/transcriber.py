"""From a video's sound to timed text, one window of Whisper at a time."""

import contextlib
import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders import DEFAULT_TRANSCRIBER
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.whisper import SAMPLE_RATE, WINDOW, NextLogits, Whisper
from caem_jax.errors import CaemError, import_extra, quoted
from caem_jax.readers.cues import Cue
from caem_jax.video.sound import Tape, mono_samples

_TICK = SAMPLE_RATE // 50  # the samples from one timestamp to the next
_SILENCE = 1e-3  # A tick's root mean square: 60 dB below full scale.
_LEAD_IN = 10 * _TICK  # of silence, which is kept before a sound
_LEAST_ADVANCE = SAMPLE_RATE  # Whatever Whisper writes, the next window starts this much later.
_SURE_OF_LANGUAGE = 0.8
_FEW_TOKENS = 32  # different ones
_LEAST_TRUST = 0.28  # Music and household noise reached 0.19, and a few words of speech had 0.39 and more.
# A phrase is a loop once it has come so many times in a row, and these hold so many tokens.
_LOOP_TIMES = 4
_LOOP_TOKENS = 16


class Heard(NamedTuple):
    """What one window adds.

    Attributes:
        cues: What was said, on a player's clock.
        reached: The seconds up to which all is transcribed.
        language: The code of the video's language, such as "de", once that is sure.
    """

    cues: list[Cue]
    reached: float
    language: str | None


class Decoded(NamedTuple):
    """Whisper's answer for one window: text and timestamps as `tokens`, and how far to trust them."""

    tokens: list[int]
    language: str
    language_probability: float
    no_speech_probability: float
    mean_log_probability: float

    @property
    def is_speech(self) -> bool:
        """Whisper's own test serves for much text. It passes most of the few words that are made up for music."""
        if len(set(self.tokens)) > _FEW_TOKENS:
            return self.no_speech_probability < 0.6 or self.mean_log_probability > -1
        trust = (1 - self.no_speech_probability) * self.language_probability * math.exp(self.mean_log_probability)
        return trust > _LEAST_TRUST


class _Checkpoint(Pretrained):
    families = {"whisper": "whisper"}  # noqa: RUF012
    example = DEFAULT_TRANSCRIBER


class Transcriber:
    """Writes down what is said in a video, in the language in which it is said.

    Args:
        name: A Whisper model: its name on the Hugging Face hub, or a folder.
        dtype: The type of the encoder's products. The default is bfloat16 where the hardware has it, and else float32.
        revision: The hub commit or the folder's checksum that the model must have.

    Attributes:
        description: The checkpoint's "model" and "revision".

    Example:
        cues = [cue for heard in Transcriber().transcribe("talk.mp4") for cue in heard.cues]
    """

    def __init__(self, name: str = DEFAULT_TRANSCRIBER, dtype: str | None = None, revision: str | None = None) -> None:
        import_extra("av", "video", "Reading sound")  # before a long download
        pretrained = _Checkpoint(name, revision)
        self.description = pretrained.description
        self._network = Whisper(pretrained, dtype)
        self._tokenizer = pretrained.tokenizer()
        path = pretrained.file("generation_config.json")
        settings = pretrained.settings(path.name)
        try:
            self._start = settings["decoder_start_token_id"]
            self._end = settings["eos_token_id"]
            no_timestamps = settings["no_timestamps_token_id"]
            self._languages = {mark.strip("<|>"): token for mark, token in settings.get("lang_to_id", {}).items()}
            self._task = settings["task_to_id"]["transcribe"] if self._languages else None
        except KeyError as error:
            raise CaemError(f"{path} lacks {error}. Copy that file from the model that this one was made of.") from None
        self._no_speech = no_timestamps - 1
        self._first_time = no_timestamps + 1
        self._suppressed = [*(settings.get("suppress_tokens") or []), no_timestamps]
        self._latest_opening = self._first_time + (settings.get("max_initial_timestamp_index") or WINDOW // _TICK)

    def transcribe(
        self, video: files.PathLike, start: float = 0.0, language: str | None = None
    ) -> Generator[Heard, None, None]:
        """Answers after each window of up to 30 seconds. A video without sound has none.

        To resume, give the last answer's `reached` and `language`. The rest is then as it would have been.
        """
        if language is not None and language not in (self._languages or ["en"]):
            known = ", ".join(sorted(self._languages or ["en"]))
            raise CaemError(f"{self.description['model']} has no language {quoted(language)}. Give one of {known}.")
        first = round(start * SAMPLE_RATE)
        with contextlib.closing(mono_samples(video, SAMPLE_RATE)) as pieces:
            tape = Tape(pieces)
            while len(samples := tape.stretch(first, WINDOW)):
                cues: list[Cue] = []
                used = _silence_to_skip(samples)
                if not used:
                    decoded = self.decode(samples, language)
                    cues, used = self._cues(decoded.tokens if decoded.is_speech else [], first, len(samples))
                    if cues and decoded.language_probability >= _SURE_OF_LANGUAGE:
                        language = decoded.language
                first += used
                yield Heard(cues, first / SAMPLE_RATE, language)

    def decode(self, samples: Float[np.ndarray, " samples"], language: str | None = None) -> Decoded:
        """The likeliest token each time, for up to 30 seconds at 16 kHz. No earlier text is given as a prompt."""
        next_logits = self._network.listen(samples)
        logits = next_logits(self._start, 0)
        if not np.isfinite(logits).all():
            raise CaemError(f"The weights of {self.description['model']} are damaged. Download it again.")
        no_speech = float(np.exp(_log_softmax(logits)[self._no_speech]))
        prompt = [self._start]
        sureness = 1.0
        if self._languages:
            shares = np.exp(_log_softmax(logits[list(self._languages.values())]))
            probabilities = dict(zip(self._languages, shares.tolist(), strict=True))
            language = language or max(probabilities, key=probabilities.__getitem__)
            sureness = probabilities[language]
            next_logits(self._languages[language], 1)
            prompt += [self._languages[language], self._task]
        tokens, mean = self._write(next_logits, prompt)
        return Decoded(tokens, language or "en", sureness, no_speech, mean)

    def _write(self, next_logits: NextLogits, prompt: list[int]) -> tuple[list[int], float]:
        """The tokens that follow the prompt, and their mean log probability."""
        tokens: list[int] = []
        scores = []

        def choices() -> Float[np.ndarray, " vocabulary"]:
            written = prompt + tokens
            return self._allowed(next_logits(written[-1], len(written) - 1), tokens)

        while len(prompt) + len(tokens) < self._network.length:
            likelihoods = _log_softmax(choices())
            scores.append(likelihoods.max())
            if likelihoods.argmax() == self._end:
                break
            tokens.append(int(likelihoods.argmax()))
            places = [place for place, token in enumerate(tokens) if token < self._end]
            if repeated := repeats_at_end([tokens[place] for place in places]):
                # Whisper is asked when the phrase first ends, and the next window starts there.
                del tokens[places[-repeated - 1] + 1 :]
                tokens += 2 * [self._first_time + int(choices()[self._first_time :].argmax())]
                break
        return tokens, float(np.mean(scores))

    def _allowed(self, logits: Float[np.ndarray, " vocabulary"], tokens: list[int]) -> Float[np.ndarray, " vocabulary"]:
        """Whisper's grammar: each piece of text stands between two times, and times never go back."""
        logits[self._suppressed] = -np.inf
        others, times = np.split(logits, [self._first_time])
        stamps = [token for token in tokens if token >= self._first_time]
        if not tokens:
            others[:] = -np.inf
            logits[self._latest_opening + 1 :] = -np.inf
        elif tokens[-1] < self._first_time:
            logits[self._first_time : stamps[-1] + 1] = -np.inf
        elif len(stamps) % 2:
            times[:] = -np.inf
        else:
            logits[: self._end] = -np.inf
            logits[self._first_time : stamps[-1]] = -np.inf
        # Neighbouring times share their probability, so they compete as one.
        if np.logaddexp.reduce(times) > others.max():
            others[:] = -np.inf
        return logits

    def _cues(self, tokens: list[int], first: int, count: int) -> tuple[list[Cue], int]:
        """The cues of a window of `count` samples from number `first`, and how many of them these account for."""
        places = [place for place, token in enumerate(tokens) if token >= self._first_time]
        times = [min((tokens[place] - self._first_time) * _TICK, count) for place in places]
        used = count
        if len(places) == 1:  # One piece of text fills the window.
            places.append(len(tokens))
            times.append(count)
        elif len(places) % 2:  # The last piece runs past the window, so the next window starts with it.
            used = min(max(times[-2], _LEAST_ADVANCE), count)
        cues: list[Cue] = []
        for opening in range(0, len(places) - 1, 2):
            words = [token for token in tokens[places[opening] : places[opening + 1]] if token < self._end]
            text = " ".join(self._tokenizer.decode(words).split())
            start, end = ((first + time) / SAMPLE_RATE for time in times[opening : opening + 2])
            if cues and cues[-1].text == text:
                cues[-1] = cues[-1]._replace(end=end)
            elif start < end and any(map(str.isalnum, text)):
                cues.append(Cue(start, end, text))
        return cues, used


def repeats_at_end(tokens: list[int]) -> int:
    """How many of the last tokens only repeat the phrase before them, if that is a loop, and else 0."""
    for length in range(1, len(tokens) // _LOOP_TIMES + 1):
        times = max(_LOOP_TIMES, -(-_LOOP_TOKENS // length))
        if tokens[-length * times :] == tokens[-length:] * times:
            return length * (times - 1)
    return 0


def _silence_to_skip(samples: Float[np.ndarray, " samples"]) -> int:
    """Whisper makes up words for silence, and dates its first words within a second of the window's start."""
    ticks = samples[: len(samples) // _TICK * _TICK].reshape(-1, _TICK)
    (audible,) = np.nonzero(ticks.std(axis=1) > _SILENCE)
    if not len(audible):
        return len(samples)
    silent = int(audible[0]) * _TICK
    return silent - _LEAD_IN if silent > SAMPLE_RATE else 0


def _log_softmax(logits: Float[np.ndarray, " choices"]) -> Float[np.ndarray, " choices"]:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
