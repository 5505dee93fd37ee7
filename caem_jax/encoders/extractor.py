"""From a video file to feature rows: of its frames, a few at a time, or of what is said in each second."""

import bisect
import collections
import contextlib
import math
import posixpath
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from caem_jax import files
from caem_jax.encoders.loading import load_text_encoder, text_tower, vision_tower
from caem_jax.encoders.pretrained import DEFAULT_ENCODER, DEFAULT_SPEECH_ENCODER, Pretrained
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.errors import CaemError, argument, import_extra
from caem_jax.readers.cues import Cue
from caem_jax.video import subtitles
from caem_jax.video.decode import ChangeDetector, FrameReader
from caem_jax.video.pictures import read_picture
from caem_jax.video.source import stated_duration

Pixels = UInt8[np.ndarray, "size size 3"]
Tag = TypeVar("Tag")
Item = TypeVar("Item")

_MOST_THREADS = 8  # that decode for an accelerator
_LONGEST_WAIT = 15  # seconds for which a batch may stay unfilled

SPEECH_RATE = 1.0
SPEECH_KIND = "speech"
SPEECH_PAUSE = 3.0  # seconds. A longer one parts two passages, and has rows of zeros.
_PASSAGE = 50  # characters. A shorter cue is a fragment of a sentence, and is read with its neighbours.
_MOST_NEIGHBOURS = 3  # on each side


class Extractor:
    """Encodes the frame on screen at (k + 0.5) / `rate` seconds as row k.

    Args:
        model: A CLIP, SigLIP or SigLIP 2 model: its name on the Hugging Face hub, or a folder.
        rate: Rows a second.
        revision: The hub commit or the folder's checksum that the model must have.
        batch_size: Frames encoded at once. The default is 8 on a CPU, and 32 for each accelerator.
        dtype: The type of matrix multiplications. The default is bfloat16 where the hardware has it, else float32.
        skip_still: Whether a frame that looks like the last encoded one takes that one's row.

    Attributes:
        description: What made the rows. Feature files, models and indexes record it.
        pretrained: The checkpoint, which also holds the text tower of the same space.
        width: The width of a row.

    Example:
        rows, duration = caem_jax.Extractor("google/siglip2-base-patch16-224").features("clip.mp4")
    """

    def __init__(
        self,
        model: str = DEFAULT_ENCODER,
        rate: float = 1.0,
        *,
        revision: str | None = None,
        batch_size: int | None = None,
        dtype: str | None = None,
        skip_still: bool = False,
    ) -> None:
        import_extra("av", "video", "Reading video")  # before a long download
        self.pretrained = Pretrained(model, revision)
        self._rate = rate
        self._batch_size = batch_size
        self._tower = vision_tower(self.pretrained, dtype)
        self.width = self._tower.width
        self.description: dict[str, Any] = {
            "kind": self.pretrained.family,
            **self.pretrained.description,
            "rows_per_second": rate,
        }
        if skip_still:
            self.description["skip_still"] = True

    @classmethod
    def from_description(cls, description: dict[str, Any], model: str | None = None) -> "Extractor":
        """The extractor that `description` records. `model` is its folder's new place, if that has moved."""
        return cls(
            model or description["model"],
            description["rows_per_second"],
            revision=description["revision"],
            skip_still=description.get("skip_still", False),
        )

    def features(
        self, video: files.PathLike, on_rows: Callable[[int], object] = lambda _: None
    ) -> tuple[Float[np.ndarray, "rows width"], float]:
        """The rows, and the duration in seconds. `on_rows` is told how many more there are, as they come."""
        reader = self.reader(video)
        frames = ((None, pixels) for pixels in self.new_frames(reader.pictures()))
        rows: list[np.ndarray] = []
        for batch in self.encode_all([frames]):
            for _, row in batch:
                rows.append(rows[-1] if row is None else row)
            on_rows(len(batch))
        return np.stack(rows), reader.duration

    def picture_row(self, picture: bytes | files.PathLike, name: str = "The picture") -> Float[np.ndarray, " width"]:
        """The row of a still picture, as if it were a frame. Give its file, or that file's content and its `name`."""
        return self._tower.encode(self.prepare(read_picture(picture, name))[None])[0]

    def reader(self, video: files.PathLike) -> FrameReader:
        return FrameReader(video, self._rate)

    def text_encoder(self) -> SentenceEncoder:
        return text_tower(self.pretrained)

    def prepare(self, picture: Any) -> Pixels:
        return self._tower.prepare(picture)

    def new_frames(self, pictures: Iterable[Any]) -> Iterator[Pixels | None]:
        # None stands for a frame that takes the row of the one before.
        detector = ChangeDetector() if self.description.get("skip_still") else None
        last = None
        for picture in pictures:
            pixels = None if picture is last else self.prepare(picture)
            last = picture
            yield None if pixels is None or (detector and not detector.has_changed(pixels)) else pixels

    def encode_all(
        self, sources: Iterable[Generator[tuple[Tag, Pixels | None], None, None]]
    ) -> Generator[list[tuple[Tag, np.ndarray | None]], None, None]:
        # Each source's tags come back in order, each with its frame's row. A batch is filled from any of the sources.
        size = self._tower.batch_size(self._batch_size)
        threads = 1 if jax.default_backend() == "cpu" else min(files.usable_cores(), _MOST_THREADS)
        with contextlib.closing(_merged(sources, threads, 2 * size)) as items:
            waiting: list[tuple[Tag, Pixels | None]] = []
            frames = 0
            since = time.monotonic()
            for item in items:
                waiting += [item] if item else []
                frames += bool(item and item[1] is not None)
                if frames == size or (waiting and time.monotonic() > since + _LONGEST_WAIT):
                    yield self._encode(waiting, size)
                    waiting = []
                    frames = 0
                    since = time.monotonic()
            if waiting:
                yield self._encode(waiting, size)

    def _encode(self, items: list[tuple[Tag, Pixels | None]], size: int) -> list[tuple[Tag, np.ndarray | None]]:
        """A short batch is padded. With one shape, a frame's row does not depend on how a run was cut into batches."""
        frames = [pixels for _, pixels in items if pixels is not None]
        rows = iter(self._tower.encode(np.stack(frames + frames[:1] * (size - len(frames)))) if frames else ())
        return [(tag, None if pixels is None else next(rows)) for tag, pixels in items]


def _merged(
    sources: Iterable[Generator[Item, None, None]], threads: int, ahead: int
) -> Generator[Item | None, None, None]:
    """The items of all sources, which run on that many threads. A second without an item gives None."""
    waiting = collections.deque(sources)
    results: queue.Queue[Any] = queue.Queue(ahead)
    closed = threading.Event()
    over = object()

    def hand_over(result: object) -> bool:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                results.put(result, timeout=0.1)
                return True
        return False

    def work() -> None:
        try:
            while not closed.is_set():
                try:
                    source = waiting.popleft()
                except IndexError:
                    break
                with contextlib.closing(source):
                    all(map(hand_over, source))
            hand_over(over)
        except BaseException as error:
            hand_over(error)

    # Not an executor: Ctrl-C must not wait for the checksum of a large file.
    workers = [threading.Thread(target=work, name="decoder", daemon=True) for _ in range(threads)]
    try:
        for worker in workers:
            worker.start()
        while threads:
            try:
                result = results.get(timeout=1)
            except queue.Empty:
                result = None
            if isinstance(result, BaseException):
                raise result
            threads -= result is over
            yield None if result is over else result
    finally:
        closed.set()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join(2)


def same_rows(a: dict[str, Any] | None, b: dict[str, Any] | None) -> bool:
    """Whether two extractors' descriptions promise the same rows. The encoder's folder may have moved."""
    return isinstance(a, dict) and isinstance(b, dict) and a | {"model": ""} == b | {"model": ""}


class SpeechExtractor:
    """As `Extractor`, for what is said. `description` is what feature files and models record of it."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.tower = load_text_encoder(model, revision, dtype=None)
        self.description: dict[str, Any] = {
            "kind": SPEECH_KIND,
            **self.tower.description,
            "rows_per_second": SPEECH_RATE,
        }
        # A copy in a folder counts too, if it has kept the model's name.
        self.is_default = posixpath.basename(model.rstrip("/")) == posixpath.basename(DEFAULT_SPEECH_ENCODER)

    def rows(self, cues: Sequence[Cue], duration: float) -> Float[np.ndarray, "rows width"]:
        shown = _shown_cues(cues, max(round(duration * SPEECH_RATE), 1))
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
    times = ((np.arange(rows) + 0.5) / SPEECH_RATE).tolist()
    shown = np.full(len(times), -1)
    for lingers in (SPEECH_PAUSE, 0):  # A cue that is on screen counts before one that has just gone.
        for number, (start, end, _) in enumerate(cues):
            shown[bisect.bisect_left(times, start) : bisect.bisect_left(times, end + lingers)] = number
    return shown


def _passage(cues: Sequence[Cue], number: int) -> str:
    first = last = number

    def is_short() -> bool:
        return sum(len(cue.text) for cue in cues[first : last + 1]) < _PASSAGE

    for _ in range(_MOST_NEIGHBOURS):
        if is_short() and last + 1 < len(cues) and cues[last + 1].start - cues[last].end < SPEECH_PAUSE:
            last += 1
        if is_short() and first and cues[first].start - cues[first - 1].end < SPEECH_PAUSE:
            first -= 1
    return " ".join(cue.text for cue in cues[first : last + 1])
