"""The one reader of annotations: any layout in, clean queries and an account of every change out."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import durations, fields, layouts, text
from caem_jax.readers.layouts import Row, Window
from caem_jax.readers.tokens import tokenise

DURATION_TOLERANCE = 0.05


class Query(NamedTuple):
    qid: str | int  # the file's own id, or else the row's index
    video: str
    sentence: str
    duration: float  # NaN when unknown
    windows: tuple[Window, ...]  # in seconds; none when unlabelled
    split: str = ""


class Dropped(NamedTuple):
    index: int  # type: ignore[assignment]
    query: Query
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.query.video} ({self.place}): {self.reason}"


@dataclasses.dataclass(frozen=True)
class Annotations:
    path: files.Path
    queries: list[Query]
    clipped: list[Query]
    dropped: list[Dropped]
    has_ids: bool

    def every_row(self) -> list[Query]:
        """Kept and dropped rows in the file's order, since other tools predict for both."""
        kept, dropped = iter(self.queries), {row.index: row.query for row in self.dropped}
        return [dropped.get(index) or next(kept) for index in range(len(self.queries) + len(dropped))]


def read_annotations(
    path: files.PathLike,
    *,
    clip: bool = True,
    duration_files: Sequence[files.Path] = (),
    more_durations: Callable[[], Mapping[str, float]] = dict,
) -> Annotations:
    """Reads a file in any layout of docs/formats.md.

    With `clip`, windows are cut to the video and unusable rows are dropped. A duration that the file lacks
    comes from `duration_files`, else from such files beside it, else from `more_durations`.
    """
    path = files.absolute(path)
    rows = []
    for row in layouts.read_rows(path):
        rows.append(row)
        if len(rows) > text.MAX_ROWS:
            raise CaemError(f"{path} has more than the limit of {text.MAX_ROWS:,} queries. Split it.")
    if not rows:
        raise CaemError(f"{path} holds no queries. See docs/formats.md for the layouts.")
    lengths = _video_durations(path, rows, duration_files, more_durations)
    has_ids = all(row.qid is not None for row in rows)
    if has_ids:
        rows = _merge_repeated_ids(path, rows)
    labelled = any(row.windows for row in rows)

    queries, clipped, dropped = [], [], []
    for index, row in enumerate(rows):
        duration = lengths[row.video] if row.duration is None else row.duration
        qid = row.qid if has_ids and row.qid is not None else index
        query = Query(qid, row.video, row.sentence, duration, row.windows or (), row.split)
        usable = tuple(_clipped(window, duration) for window in query.windows if not _fault(window, duration))
        if labelled and not query.windows:
            reason = "no start or end"
        elif duration <= 0:
            reason = "the duration is not above 0"
        elif clip and not tokenise(row.sentence):
            reason = "no words in the query"
        else:
            reason = _fault(query.windows[0], duration) if clip and labelled and not usable else ""
        if reason:
            dropped.append(Dropped(index, query, row.place, reason))
            continue
        if clip and usable != query.windows:
            query = query._replace(windows=usable)
            clipped.append(query)
        queries.append(query)
    if not queries:
        raise CaemError(f"{path}: none of its {len(rows)} rows is usable, such as {dropped[0]}. Mend the file.")
    return Annotations(path, queries, clipped, dropped, has_ids)


def _clipped(window: Window, duration: float) -> Window:
    return max(window[0], 0.0), duration if window[1] > duration else window[1]


def _fault(window: Window, duration: float) -> str:
    start, end = window
    if start >= duration:
        return "starts after the video ends"
    if end <= start:
        return "reversed" if end < start else "empty"
    return "ends before the video starts" if end <= 0 else ""


def _video_durations(
    path: files.Path,
    rows: list[Row],
    duration_files: Sequence[files.Path],
    more: Callable[[], Mapping[str, float]],
) -> dict[str, float]:
    stated: dict[str, float] = {}
    for row in rows:
        if row.duration is None or row.duration <= 0:
            continue
        first = stated.setdefault(row.video, row.duration)
        if abs(first - row.duration) > DURATION_TOLERANCE * first:
            raise CaemError(
                f"{path}, {row.place}: the video {row.video} lasts {row.duration:g} s here and {first:g} s above. "
                "The duration is the whole video's, not the moment's; correct it or remove the column."
            )
    lacking = {row.video for row in rows if row.duration is None} - set(stated)
    if not lacking:
        return stated
    beside = (file for file in files.visible_files(path.parent) if durations.is_durations_file(file) and file != path)
    for source in (durations.read_durations(duration_files or list(beside)), more()):
        ids = fields.VideoIds(source, f"The durations for {path}")
        stated |= {video: source[name] for video in lacking - set(stated) if (name := ids.find(video))}
    return dict.fromkeys(lacking, float("nan")) | stated


def _merge_repeated_ids(path: files.Path, rows: list[Row]) -> list[Row]:
    """A table gives a query several windows by repeating its id."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(str(row.qid), row)
        if first is row:
            continue
        if (first.video, first.sentence) != (row.video, row.sentence):
            raise CaemError(
                f"{path}, {row.place}: the id {quoted(row.qid)} already names another query ({first.place}). "
                "Give each query its own id."
            )
        merged[str(row.qid)] = first._replace(windows=tuple(dict.fromkeys((first.windows or ()) + (row.windows or ()))))
    return list(merged.values())
