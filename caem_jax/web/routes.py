"""The JSON API. Each route calls the service, and its docstring describes it at /openapi.json."""

import tempfile
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from caem_jax import files
from caem_jax.web import MAX_QUERY_CHARACTERS, MAX_RESULTS, schemas, service

router = APIRouter(prefix="/api", responses={"4XX": {"model": schemas.Problem}, "5XX": {"model": schemas.Problem}})


async def _service(request: Request) -> service.Service:
    return request.app.state.service


def _temporary_folder() -> Iterator[files.Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield files.absolute(folder)


def _gives(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


def _download(text: str, name: str) -> Response:
    return Response(text, 200, {"Content-Disposition": f'attachment; filename="{name}"'}, "text/plain")


Service = Annotated[service.Service, Depends(_service)]
VideoId = Annotated[str, Path(pattern=schemas.VIDEO_ID)]
Sentence = Annotated[str, Query(max_length=MAX_QUERY_CHARACTERS, description="A sentence that describes the moment.")]
Search = Annotated[schemas.Search, Query()]
Seconds = Annotated[float, Query(ge=0, allow_inf_nan=False)]


@router.get("/status")
def status(service: Service) -> schemas.Status:
    """How far indexing and training have come, and which model searches."""
    return service.status()


@router.post("/index", status_code=202)
def look_for_videos(service: Service) -> None:
    """Looks for new, changed and removed videos now. This also happens once a minute."""
    service.look_for_videos()


@router.get("/search")
def search(service: Service, asked: Search) -> list[schemas.SearchResult]:
    """The best moments in the videos that are indexed so far, best first. With `all`, every confident one."""
    return service.search(asked).results


@router.get("/answer")
def answer(service: Service, asked: Search) -> schemas.SearchResponse:
    """As /api/search, with how many videos were searched and any remarks."""
    return service.search(asked)


@router.get("/timeline", **_gives("text/plain"))
def results_timeline(service: Service, asked: Annotated[schemas.TimelineSearch, Query()]) -> Response:
    """The results of /api/search as a timeline for an editor."""
    found = schemas.Listed(q="" if asked.like else asked.q, results=service.search(asked).results)
    return timeline_of(service, found, asked.format)


@router.post("/timeline", **_gives("text/plain"))
def timeline_of(service: Service, listed: schemas.Listed, format: schemas.TimelineFormat = "otio") -> Response:
    """Results that a search gave before, as a timeline for an editor. Nothing is searched again."""
    return _download(service.results_timeline(listed, format), f"results.{format}")


@router.post("/pictures", status_code=201)
async def add_picture(service: Service, request: Request, name: Sentence = "The picture") -> schemas.Picture:
    """Takes a picture's file as the body, to search for. Messages call it by `name`."""
    return await run_in_threadpool(service.add_picture, await request.body(), name)


@router.post("/transcription", status_code=202)
def start_transcribing(service: Service) -> None:
    """Transcribes the videos that have sound and no subtitles, and any that come later. /api/status tells how far."""
    service.transcribe(True)


@router.delete("/transcription", status_code=204)
def stop_transcribing(service: Service) -> None:
    """Stops that. What has been heard so far is kept."""
    service.transcribe(False)


@router.get("/videos")
def list_videos(service: Service) -> list[schemas.ListedVideo]:
    """The videos that are indexed so far."""
    return service.videos()


@router.get("/videos/{video}")
def describe_video(service: Service, video: VideoId) -> schemas.ListedVideo:
    """One video. The status is 410 if its file has gone."""
    return service.video(video)


@router.get("/videos/{video}/curve")
def curve(service: Service, video: VideoId, asked: Annotated[schemas.Stretch, Query()]) -> schemas.ScoreCurve:
    """How well each part of the video matches the query."""
    return service.curve(video, asked)


@router.get("/videos/{video}/words")
def words(service: Service, video: VideoId, track: str | None = None) -> list[schemas.SpokenLine]:
    """What is said in the video, in one of its tracks, or else in the first."""
    return service.words(video, track)


@router.get("/videos/{video}/tracks")
def tracks(service: Service, video: VideoId) -> list[str]:
    """The names of the video's subtitles or transcript, with those beside its copies."""
    return service.library.tracks(service.video(video).id)


@router.get("/videos/{video}/thumbnail", **_gives("image/jpeg"))
def thumbnail(service: Service, video: VideoId, at: Seconds = 0) -> Response:
    """The frame at that time."""
    return Response(service.thumbnail(video, at), 200, {"Cache-Control": "private, max-age=86400"}, "image/jpeg")


@router.post("/videos/{video}/playback")
def prepare_playback(service: Service, video: VideoId) -> schemas.Playback:
    """Starts a preview if the video needs one. Repeat the request until it is ready."""
    return service.playback(video)


@router.get("/videos/{video}/media", **_gives("video/*"))
def media(service: Service, video: VideoId) -> Response:
    """The video, or its preview if browsers cannot play it. It takes Range requests."""
    return FileResponse(service.media(video))


@router.get("/videos/{video}/clip", **_gives("video/mp4"))
def clip(
    service: Service,
    folder: Annotated[files.Path, Depends(_temporary_folder)],
    video: VideoId,
    start: Seconds,
    end: Seconds,
    q: Sentence = "clip",
    rank: Annotated[int | None, Query(ge=1, le=MAX_RESULTS)] = None,
) -> Response:
    """The span as an MP4 file, named after the sentence and its rank among the results."""
    file = service.clip(video, start, end, q, rank, folder)
    return FileResponse(file, filename=file.name)


@router.get("/labels")
def list_labels(service: Service) -> schemas.LabelList:
    """The labels in the file as it is now, and those that can be restored."""
    return service.labels.all()


@router.get("/labels/timeline", **_gives("text/plain"))
def labels_timeline(service: Service, format: schemas.TimelineFormat = "otio") -> Response:
    """The labels whose videos are there, as a timeline for an editor."""
    return _download(service.labels_timeline(format), f"labels.{format}")


@router.post("/labels", status_code=201)
def add_label(service: Service, label: schemas.NewLabel) -> schemas.SavedLabel:
    """Saves a label. Repeating the request adds no second row."""
    return service.add_label(label)


@router.post("/labels/undo")
def undo_change(service: Service, change: str | None = None) -> schemas.LastChange:
    """Takes back the last change. Given that change's id, the status is 409 if another has been made since."""
    return service.labels.undo(change)


@router.post("/labels/dismiss", status_code=204)
def dismiss_notices(service: Service) -> None:
    """Ends the notices about labels that another program changed, and about those that followed their video."""
    service.labels.dismiss()


@router.patch("/labels/{label}")
def change_label(service: Service, label: str, change: schemas.LabelChange) -> schemas.SavedLabel:
    """Changes a label, or links it to another video. The status is 409 if someone else has changed it first."""
    return service.labels.change(label, change)


@router.delete("/labels/{label}", status_code=204)
def delete_label(service: Service, label: str) -> None:
    """Takes a label out of the file. It can be restored."""
    service.labels.delete(label)


@router.post("/labels/{label}/restore")
def restore_label(service: Service, label: str) -> schemas.SavedLabel:
    """Puts a removed label back, with its other cells."""
    return service.labels.restore(label)


@router.post("/training", status_code=202)
def start_training(service: Service) -> schemas.Training:
    """Trains a model on the labels, in a separate process. /api/status gives its progress."""
    return service.train()


@router.delete("/training")
def cancel_training(service: Service) -> schemas.Training:
    """Ends the training, and removes what it wrote."""
    return service.training_job.cancel()


@router.get("/models")
def list_models(service: Service) -> list[schemas.Model]:
    """The models that can search, with their scores beside zero-shot."""
    return service.models.all()


@router.delete("/models/{model}", status_code=204)
def delete_model(service: Service, model: str) -> None:
    """Deletes a model that was trained here, for good. If it was searching, zero-shot takes over."""
    service.delete_model(model)


@router.put("/model")
def choose_model(service: Service, choice: schemas.ModelChoice) -> schemas.Model:
    """Chooses the model that searches, also after a restart."""
    return service.choose_model(choice.id)
