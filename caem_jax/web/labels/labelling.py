"""The labels as the API takes and gives them: checked against their videos, and with what must be said about them."""

import collections
import math
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.readers.sheet import Label, SheetRow
from caem_jax.search.index.ready import IndexedVideo
from caem_jax.web import schemas
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.labels.history import LabelRecord, UndoStep
from caem_jax.web.labels.label_file import LabelFile
from caem_jax.web.labels.ledger import Ledger
from caem_jax.web.schemas import Conflict, NotFound, counted, message_of
from caem_jax.web.training import models

_MOST_MESSAGES = 3


class LabelService:
    """What the routes of labels do."""

    def __init__(self, file: LabelFile, videos: Callable[[], VideoSnapshot]) -> None:
        self.file = file
        self._videos = videos
        self._cannot_follow = ""

    def all(self) -> schemas.LabelList:
        ledger = self.file.read(self._videos())
        rows = ledger.sheet.rows.values()
        labels = [_saved(ledger, row) for row in rows if row.is_label]
        removed = ledger.removed()
        notices = [schemas.Notice(text=text) for text in (self._cannot_follow, *_about_the_file(ledger)) if text]
        notices += [schemas.Notice(text=text, dismissible=True) for text in _news(ledger, removed)]
        return schemas.LabelList(
            labels=labels,
            removed=[
                schemas.RemovedLabel(id=name, elsewhere=record.fate != "deleted", **_described(ledger, record))
                for name, record in removed.items()
            ],
            unread_lines=[row.place.line for row in rows if not row.is_label],
            notices=notices,
            last_change=_last_change(ledger),
            supply=models.supply(labels, ledger.videos),
        )

    def add(self, new: schemas.NewLabel) -> schemas.SavedLabel:
        def add(ledger: Ledger) -> schemas.SavedLabel:
            _refuse_doubtful_times(ledger)
            start, end = checked_span(new.start, new.end, _indexed(ledger, new.video_id).duration)
            return _saved(ledger, ledger.add(new.video_id, start, end, _sentence(new.query)))

        return self.file.change(self._videos(), add)

    def change(self, name: str, change: schemas.LabelChange) -> schemas.SavedLabel:
        def edit(ledger: Ledger) -> schemas.SavedLabel:
            row = ledger.row(name)
            given = change.model_dump(include={"start", "end", "query"}, exclude_none=True)
            values = {role: value for role, value in given.items() if value != getattr(row.label, role)}
            if "query" in values:
                values["query"] = _sentence(values["query"])
            video = _indexed(ledger, change.video_id) if change.video_id else _video_of(ledger, row)
            wanted = row.label._replace(**values)
            if video and change.video_id:
                others = ledger.others_of_its_video(row) if change.whole_video else []
                _refuse_shorter_video(video, [wanted, *(other.label for other in others)])
            if values.keys() & {"start", "end"}:
                duration = video.duration if video else math.inf
                mends_its_end = row.label.start < duration < row.label.end
                if not mends_its_end:
                    _refuse_doubtful_times(ledger)
                span = checked_span(wanted.start, wanted.end, duration)
                values |= {role: time for role, time in zip(("start", "end"), span, strict=True) if role in values}
            return _saved(ledger, ledger.change(row, values, change.video_id, change.whole_video))

        return self.file.change(self._videos(), edit)

    def delete(self, name: str) -> None:
        self.file.change(self._videos(), lambda ledger: ledger.delete(name))

    def restore(self, name: str) -> schemas.SavedLabel:
        return self.file.change(self._videos(), lambda ledger: _saved(ledger, ledger.restore(name)))

    def undo(self, expected: str | None) -> schemas.LastChange:
        def undo(ledger: Ledger) -> tuple[schemas.LastChange, bool]:
            last = _last_change(ledger)
            if last is None:
                raise Conflict("There is no change to undo.")
            if expected not in (None, last.id):
                raise Conflict(f"Nothing was undone, since the last change is now {last.description}.")
            return last, ledger.undo()

        change, is_undone = self.file.change(self._videos(), undo)
        if not is_undone:
            raise Conflict(
                f"Another program has changed the label since {change.description}, so that step was skipped. "
                "Any earlier version of it is among the removed labels."
            )
        return change

    def dismiss(self) -> None:
        self.file.change(self._videos(), Ledger.dismiss)

    def follow(self, videos: VideoSnapshot) -> None:
        """After a look at the whole folder. A label stays with its footage even where its row cannot be written."""
        self._cannot_follow = ""
        try:
            ledger = self.file.read(videos)
            if ledger.follow():
                self.file.change(videos, Ledger.follow)
            if ledger.left_behind:
                names = some_of((f"{old} is now {new}" for old, new in ledger.left_behind.items()), 3)
                self._cannot_follow = (
                    f"{names}, which {ledger.sheet.encoding} cannot hold. The labels stay with their footage here, but "
                    f"`caem train` reads the old name. Save {ledger.sheet.path.name} as UTF-8, and press Rescan."
                )
        except (CaemError, OSError) as error:
            self._cannot_follow = f"The file may still give old names for videos that have moved. {message_of(error)}"


def checked_span(start: float, end: float, duration: float) -> tuple[float, float]:
    """Cut to the video, in hundredths of a second."""
    if start >= duration:
        raise CaemError(f"The span starts at {start:g} s, and the video ends at {duration:g} s. Give an earlier start.")
    span = (round(start, 2), round(min(end, duration), 2))
    if span[0] >= span[1]:
        raise CaemError(f"A span must end after it starts, unlike {start:g} to {end:g} s.")
    return abs(span[0]), span[1]  # JSON allows -0.0.


def _refuse_shorter_video(video: IndexedVideo, labels: list[Label]) -> None:
    late = [f"{quoted(label.query)} at {label.start:g} s" for label in labels if label.start >= video.duration]
    if late:
        raise CaemError(
            f"Nothing was linked, since {video.path} ends at {video.duration:g} s, before "
            f"{counted(len(late), 'label')}: {some_of(late)}. Choose another video, or first change or delete those."
        )


def _sentence(query: str) -> str:
    query = " ".join(query.replace("\ufeff", "").split())
    if not any(map(str.isalnum, query)) or {"Cc", "Cs"} & set(map(unicodedata.category, query)):
        raise CaemError("A label needs a sentence that describes the moment, in words and without control characters.")
    return query


def _indexed(ledger: Ledger, video: str) -> IndexedVideo:
    if video not in ledger.videos.by_id:
        raise NotFound("This video is not in the index. It may have been moved away or deleted.")
    return ledger.videos.by_id[video]


def _video_of(ledger: Ledger, item: SheetRow | LabelRecord) -> IndexedVideo | None:
    return ledger.videos.by_id.get(ledger.footage(item) or "")


def _described(ledger: Ledger, item: SheetRow | LabelRecord) -> dict[str, Any]:
    video = _video_of(ledger, item)
    if video:
        problem = item.fault(video.duration) if isinstance(item, SheetRow) else None
    elif not ledger.videos.settled:
        problem = "the video is not indexed yet"
    elif ledger.videos.named(item.label.video):
        problem = "other footage has taken the video's name"
    else:
        problem = "the video is missing"
    return item.label._asdict() | {"video_id": video and video.id, "problem": problem or None}


def _saved(ledger: Ledger, row: SheetRow) -> schemas.SavedLabel:
    return schemas.SavedLabel(id=row.id, **_described(ledger, row))


def _doubt_about_times(ledger: Ledger) -> str | None:
    videos = (_video_of(ledger, row) for row in ledger.sheet.rows.values() if row.is_label)
    durations = [video.duration if video else math.nan for video in videos]
    return ledger.sheet.doubt_about_times(durations, (record.label for record in ledger.history.kept))


def _refuse_doubtful_times(ledger: Ledger) -> None:
    if doubt := _doubt_about_times(ledger):
        raise Conflict(f"{doubt} Until then, no time can be saved.")


def _about_the_file(ledger: Ledger) -> Iterator[str | None]:
    sheet = ledger.sheet
    yield from (f"{sheet.path.name}: {note}" for note in sheet.notes)
    yield _doubt_about_times(ledger)
    if unread := [row for row in sheet.rows.values() if not row.is_label]:
        reasons = " ".join(f"Line {row.place.line}: {row.fault()}." for row in unread[:_MOST_MESSAGES])
        yield f"{sheet.path.name} has {counted(len(unread), 'row')} without a label. {reasons}"
    try:
        sheet.check_query_ids()
    except CaemError as error:
        yield message_of(error)
    missing = collections.Counter(
        row.label.video for row in sheet.rows.values() if row.is_label and not _video_of(ledger, row)
    )
    if missing and ledger.videos.settled:
        notice = (
            f"The video is missing for {counted(missing.total(), 'label')} ({some_of(missing, 3)}). "
            "They are kept, and left out of training here, until it is back or you link them to another."
        )
        if taken := [name for name in missing if ledger.videos.named(name)]:
            notice += (
                f" Other footage now lies at {some_of(taken, 3)}, and the labels stay with their own. "
                "`caem train` goes by the names alone, so do not give it features of that footage."
            )
        yield notice


def _news(ledger: Ledger, removed: dict[str, LabelRecord]) -> Iterator[str]:
    if lost := sum(record.fate == "saved" for record in removed.values()):
        yield (
            f"Another program has changed or removed {counted(lost, 'label')} saved here. "
            "If that was not meant, restore from the removed labels below."
        )
    if moves := ledger.history.moves:
        names = some_of((f"{old} is now {new}" for old, new, _ in reversed(moves)), 3)
        rows = counted(sum(count for *_, count in moves), "row")
        yield f"Labels follow their footage, so {rows} got a new name: {names}."


def _last_change(ledger: Ledger) -> schemas.LastChange | None:
    changes = ledger.history.changes
    if not changes:
        return None
    return schemas.LastChange(id=files.digest([len(changes), repr(changes[-1][0])]), description=_in_words(changes[-1]))


def _in_words(steps: list[UndoStep]) -> str:
    before, after = steps[0]
    if before and after and before.footage != after.footage:
        return f"linking {counted(len(steps), 'label')} to {after.label.video}"
    verb = "editing" if before and after else "deleting" if before else "saving"
    return next(f"{verb} {quoted(record.label.query)}" for record in (after, before) if record)
