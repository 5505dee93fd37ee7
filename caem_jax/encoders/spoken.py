"""From timed text to feature rows: each second has the sentence vector of what is being said."""

import bisect
import math
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from caem_jax import files
from caem_jax.encoders import DEFAULT_SPEECH_ENCODER
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.errors import CaemError, argument
from caem_jax.readers.cues import Cue
from caem_jax.video import subtitles
from caem_jax.video.source import stated_duration

RATE = 1.0
KIND = "speech"
PAUSE = 3.0  # seconds. A longer one parts two passages, and has rows of zeros.
_PASSAGE = 50  # characters. A shorter cue is a fragment of a sentence, and is read with its neighbours.
_MOST_NEIGHBOURS = 3  # on each side


class SpeechExtractor:
    """As `Extractor`, for what is said. `description` is what feature files and models record of it."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.tower = load_text_encoder(model, revision, dtype=None)
        self.description: dict[str, Any] = {"kind": KIND, **self.tower.description, "rows_per_second": RATE}
        # A copy in a folder counts too, if it has kept the model's name.
        self.is_default = posixpath.basename(model.rstrip("/")) == posixpath.basename(DEFAULT_SPEECH_ENCODER)

    def rows(self, cues: Sequence[Cue], duration: float) -> Float[np.ndarray, "rows width"]:
        shown = _shown_cues(cues, max(round(duration * RATE), 1))
        said = np.unique(shown[shown >= 0])
        vectors = np.zeros((len(cues) + 1, self.tower.width), np.float32)  # The last is silence.
        vectors[said] = self.tower.sentence_vectors([_passage(cues, number) for number in said.tolist()])
        return vectors[shown]

    def features(self, video: files.PathLike) -> tuple[Float[np.ndarray, "rows width"], float]:
        """The rows of a video's first subtitles, beside it or inside it, and its duration."""
        place = files.absolute(video)
        duration = stated_duration(place)
        beside = subtitles.files_by_video(place.parent).get(place.name, [])
        tracks, problems = subtitles.read_tracks(place, beside, duration or math.inf)
        if problems:
            raise CaemError(next(iter(problems.values())))
        if not tracks:
            raise CaemError(
                f"{place} has no subtitles, and this model was trained on speech. Put a .srt file beside it, or give "
                f"{argument('features')} from `caem extract --in=speech --transcribe`."
            )
        return self.rows(next(iter(tracks.values())), duration), duration


def _shown_cues(cues: Sequence[Cue], rows: int) -> Int[np.ndarray, " rows"]:
    """For each row, the number of the latest cue that still holds, or -1."""
    times = ((np.arange(rows) + 0.5) / RATE).tolist()
    shown = np.full(len(times), -1)
    for lingers in (PAUSE, 0):  # A cue that is on screen counts before one that has just gone.
        for number, (start, end, _) in enumerate(cues):
            shown[bisect.bisect_left(times, start) : bisect.bisect_left(times, end + lingers)] = number
    return shown


def _passage(cues: Sequence[Cue], number: int) -> str:
    first = last = number

    def is_short() -> bool:
        return sum(len(cue.text) for cue in cues[first : last + 1]) < _PASSAGE

    for _ in range(_MOST_NEIGHBOURS):
        if is_short() and last + 1 < len(cues) and cues[last + 1].start - cues[last].end < PAUSE:
            last += 1
        if is_short() and first and cues[first].start - cues[first - 1].end < PAUSE:
            first -= 1
    return " ".join(cue.text for cue in cues[first : last + 1])
