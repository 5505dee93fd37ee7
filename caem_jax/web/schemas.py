"""What the API takes and gives, errors included. /openapi.json is made from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PlainSerializer

from caem_jax.errors import CaemError, printable
from caem_jax.files import shown
from caem_jax.web import MAX_QUERY_CHARACTERS, MAX_RESULTS


class ReadOnly(CaemError):
    http_status = 403


class NotFound(CaemError):
    http_status = 404


class Conflict(CaemError):
    http_status = 409


class Gone(CaemError):
    http_status = 410


class NotReady(CaemError):
    http_status = 503


def message_of(error: Exception) -> str:
    """What the user is told."""
    if isinstance(error, CaemError):
        text = str(error)
    elif isinstance(error, OSError):
        text = f"{error.filename or 'A file'}: {error.strerror or error}. Check its permissions and the free space."
    else:
        text = f"Something went wrong ({type(error).__name__}). The server's terminal has the details."
    return printable(text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


VIDEO_ID = r"^[0-9a-f]{16}$"
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Sentence = Annotated[str, Field(min_length=1, max_length=MAX_QUERY_CHARACTERS)]
Shown = Annotated[str, PlainSerializer(shown, str)]  # It may hold a file's name, whose bytes need not be UTF-8.


class Problem(BaseModel):
    detail: str = Field(description="What went wrong, and the remedy.")


class ListedVideo(BaseModel):
    id: str = Field(description="From the file's content, so it survives a new name.")
    path: Shown = Field(description="Relative to the folder.")
    duration: float


class Asked(BaseModel):
    """What to look for, and where."""

    model_config = ConfigDict(populate_by_name=True)

    q: str = Field("", max_length=MAX_QUERY_CHARACTERS, description="A sentence that describes the moment.")
    like: str = Field("", max_length=100, description="In place of q: a picture's id, or VIDEO_ID,START,END.")
    in_: Literal["picture", "speech"] | None = Field(None, alias="in", description="Searches that alone.")


class Search(Asked):
    top_k: int = Field(10, ge=1, le=MAX_RESULTS)
    all: bool = False
    include: list[str] = Field([], description="Globs, one of which a video's path, name or folder must fit.")
    exclude: list[str] = Field([], description="Globs of the videos to leave out.")
    after: str = Field("", description="Only videos from this date on, as in 2024-05-31.")
    before: str = Field("", description="Only videos from before this date.")

    def narrowing(self) -> dict[str, Any]:
        return self.model_dump(include={"include", "exclude", "after", "before"})


TimelineFormat = Literal["otio", "edl", "fcpxml"]


class TimelineSearch(Search):
    format: TimelineFormat = "otio"


class Stretch(Asked):
    start: Seconds = 0
    end: Seconds | None = None


class Picture(BaseModel):
    id: str = Field(description="For `like` in a search, until the server ends or has had 100 newer pictures.")


class SpokenLine(BaseModel):
    start: float
    end: float
    text: str


class SearchResult(BaseModel):
    video: Shown
    video_id: str
    start: FiniteFloat
    end: FiniteFloat
    score: float = Field(description="From 0 to 1. It ranks moments, and is not a probability.")
    confident: bool | None = Field(description="False if it is only the closest. Null if the encoder cannot tell.")
    unseen: list[Shown] = Field([], description="The words that the picture does not bear out, if it matches the rest.")
    copies: list[Shown] = Field(description="The paths of other files with the very same content.")
    source: Literal["picture", "speech"]
    text: str | None = Field(description="For speech, the words that are said.")
    track: str | None = Field(default=None, description="For speech, the subtitles or the transcript that matched.")
    peak: float = Field(description="The time of the span's best frame, for a thumbnail.")


class Listed(BaseModel):
    q: str = Field("", max_length=MAX_QUERY_CHARACTERS, description="The sentence that found them, if one did.")
    results: list[SearchResult] = Field(max_length=MAX_RESULTS)


class SearchResponse(BaseModel):
    results: list[SearchResult]
    videos: int = Field(description="How many were searched.")
    index_version: str = Field(description="As in the status, when the search began.")
    notes: list[Shown]


class ScoreCurve(BaseModel):
    """Zero-shot scores. Where there are many rows, a point is the best of its neighbours."""

    times: list[float]
    scores: list[float]


class Playback(BaseModel):
    ready: bool = Field(description="False while a copy that browsers can play is being made.")


class NewLabel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    video_id: str = Field(pattern=VIDEO_ID)
    start: Seconds
    end: Seconds
    query: Sentence


class LabelChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    start: Seconds | None = None
    end: Seconds | None = None
    query: Sentence | None = None
    video_id: str | None = Field(default=None, pattern=VIDEO_ID, description="Links the label to this video.")
    whole_video: bool = Field(default=False, description="Also links the other labels of its former video.")


class SavedLabel(BaseModel):
    id: str = Field(description="From the label's values, so an edit gives it a new id.")
    video: str
    video_id: str | None = Field(description="Null if its footage is not in the index.")
    start: float
    end: float
    query: str
    problem: str | None = Field(description="Why training would leave it out.")


class RemovedLabel(SavedLabel):
    elsewhere: bool = Field(description="Whether another program changed or removed it after it was saved here.")


class Notice(BaseModel):
    text: Shown
    dismissible: bool = False


class LastChange(BaseModel):
    id: str
    description: str


class Supply(BaseModel):
    """What the labels offer for training."""

    labels: int
    videos: int
    enough: bool = Field(description="Whether training can start.")
    notes: list[str] = Field(description="How many more are needed, and which are left out.")


class LabelList(BaseModel):
    labels: list[SavedLabel]
    removed: list[RemovedLabel]
    unread_lines: list[int] = Field(description="Rows of the file that hold no usable label. They are kept.")
    notices: list[Notice]
    last_change: LastChange | None = Field(description="The one that an undo would take back.")
    supply: Supply


class Score(BaseModel):
    value: float
    interval: list[float] | None = Field(description="95%, over resamples of videos. Null for very few videos.")


class ComparedMetric(BaseModel):
    """One metric, in percent."""

    metric: str
    zero_shot: Score
    trained: Score
    difference: Score


class ModelComparison(BaseModel):
    """A trained model beside zero-shot, on videos that neither trained it nor chose its weights."""

    labels: int
    videos: int
    held_out_labels: int
    held_out_videos: int
    scores: list[ComparedMetric]
    verdict: Literal["too few", "better", "worse", "no clear difference"]
    explanation: str


class Model(BaseModel):
    id: str
    name: Shown
    folder: Shown | None = None
    comparison: ModelComparison | None = None
    problem: Shown | None = None


class ModelChoice(BaseModel):
    id: str = Field(max_length=100)


class Training(BaseModel):
    state: Literal["idle", "running", "finished", "cancelled", "failed"] = "idle"
    message: str = ""
    fraction: float | None = Field(default=None, description="The share of the epochs that is done.")


class Indexing(BaseModel):
    state: Literal["loading", "indexing", "ready", "elsewhere", "failed"] = "loading"
    videos: int = Field(default=0, description="How many can be searched now.")
    seconds: float = Field(default=0, description="How long those last together.")
    version: str = Field(default="", description="Differs after a video has come, gone, moved or got more rows.")
    first_pass: bool = Field(
        default=True, description="False once every video can be searched, and is being filled in."
    )
    work: str = Field(default="picture", description='"picture", "closer", "text", or "sound" while it transcribes.')
    with_text: int = Field(default=0, description="How many videos have subtitles or a transcript.")
    untranscribed: int = Field(default=0, description="How many have sound and neither.")
    transcribing: bool = Field(default=False, description="Whether those are being transcribed, or will be.")
    transcription_error: str | None = Field(default=None, description="Why the last request to transcribe failed.")
    wordless: list[Shown] = Field(default=[], description="The videos in whose sound no words were heard.")
    files_done: int = 0
    files_total: int = 0
    fraction: float | None = None
    current: Shown | None = None
    seconds_left: float | None = None
    problems: list[Shown] = []


class Status(BaseModel):
    folder: Shown
    labels_file: Shown
    labels_version: str = Field(description="Differs after every change to the labels, by any program.")
    models_version: str
    warnings: list[Shown]
    model: Model = Field(description="The one that searches.")
    indexing: Indexing
    training: Training
