"""The one reader of annotations: any layout in, clean queries and an account of every change out."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, argument, quoted, some_of
from caem_jax.metrics import whole_clips
from caem_jax.readers import documents, fields, known, layouts, selection, text, times, units
from caem_jax.readers.fields import VideoIds, reading_argument
from caem_jax.readers.layouts import Ratings, Row, Window
from caem_jax.readers.selection import FileKind, FileLayout, Selection
from caem_jax.readers.units import Unit
from caem_jax.readers.word_vectors import tokenise

logger = logging.getLogger(__name__)


def is_durations_file(path: files.Path) -> bool:
    """Charades' own CSV files, VSLNet's charades.json, EPIC-Kitchens' video_info, or a name with "duration"."""
    name = path.name.lower()
    known = name.startswith("charades_v1_") or name == "charades.json" or "duration" in name or "video_info" in name
    return known and name.endswith((".csv", ".tsv", ".json"))


def _read_text(path: files.Path, encoding: str) -> text.TextFile:
    file = text.read_text(path, encoding)
    for note in file.notes:
        logger.warning("%s: %s", path, note)
    return file


def _select_plainly(file: text.TextFile, roles: Sequence[str], forms: Sequence[FileLayout]) -> Selection:
    """The rows of a file that holds these roles and no moments, such as a list of queries or of durations."""
    document = documents.read_document(file, lambda names: len(fields.names_by_role(names).keys() & {*roles, "id"}))
    kind = FileKind(forms, [lambda values: values.keys() >= {*roles}])
    found = selection.recognise(document, kind, {})
    if found is None and document.root:
        raise CaemError(
            f"{file.path}: no {' and '.join(roles)} were found in its rows. "
            f"A table needs a header row such as: {','.join(roles)}. See docs/data.md for other layouts."
        )
    found = found or Selection(document, FileLayout("no rows", "rows=*"), {}, kind)
    selection.refuse_rivals(found, roles if document.table else (), takes_fields=False)
    return found


def read_durations(paths: Sequence[files.Path], encoding: str = "") -> dict[str, float]:
    """From tables with an id and a length or duration, or JSON of {video: seconds or {duration}}."""
    durations: dict[str, float] = {}
    for path in paths:
        found = _select_plainly(_read_text(path, encoding), ("video", "duration"), known.DURATIONS)
        clock = times.TimeReader(found, Unit(""))
        for record in found.records:
            with fields.at(path, record.place):
                video = fields.identifier(record.values.get("video"), "video id")
                duration = clock.duration(record)
                if duration is not None and abs(durations.setdefault(video, duration) - duration) > 0.5:
                    raise fields.BadValue(f"{video} has two durations. Keep the right one")
    return durations


DURATION_TOLERANCE = 0.05


class Query(NamedTuple):
    qid: str | int  # the file's own id, or else the row's index
    video: str
    sentence: str
    duration: float  # NaN when unknown
    windows: tuple[Window, ...]  # in seconds; none when unlabelled
    split: str = ""
    saliency: Ratings = ()  # none when unrated
    absent: str = ""  # for a query that is not in its video, the name of its set

    @property
    def clips(self) -> int:
        return min(whole_clips(self.duration), text.MAX_ROWS)

    def clip_ratings(self) -> Float[np.ndarray, "clips raters"]:
        """From 0 to 4, and 0 where a clip has none. An unrated query has no raters."""
        ratings = np.zeros((self.clips, len(self.saliency[0][1]) if self.saliency else 0))
        for clip, rated in self.saliency:
            ratings[clip : clip + 1] = rated
        return ratings


class Dropped(NamedTuple):
    query: Query
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.query.video} ({self.place}): {self.reason}"


@dataclasses.dataclass(frozen=True)
class Annotations:
    """One file's usable queries, and what was clipped, dropped or doubted in reading it."""

    path: files.Path
    queries: list[Query]
    clipped: list[Query]
    dropped: list[Dropped]
    has_ids: bool
    layout: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)  # what was assumed, repaired or doubted
    unclipped: dict[str | int, tuple[Window, ...]] = dataclasses.field(default_factory=dict)  # by qid, if clipped
    absent: list[Query] = dataclasses.field(default_factory=list)  # those that have no moment
    rows: list[Query] = dataclasses.field(default_factory=list)  # all of the file's, since other tools predict for all

    @property
    def asked(self) -> list[Query]:
        """The queries that are scored: those with a moment, and then the absent ones."""
        return self.queries + self.absent


def read_annotations(
    path: files.PathLike,
    *,
    clip: bool = True,
    duration_files: Sequence[files.Path] = (),
    more_durations: Callable[[], Mapping[str, float]] = dict,
    fields: str = "",
    unit: str = "",
    encoding: str = "",
) -> Annotations:
    """Reads a file in any layout of docs/data.md, or a folder with a subtitle or ELAN file for each video.

    With `clip`, windows are cut to the video and unusable rows are dropped. A duration that the file lacks
    comes from `duration_files`, else from such files beside it, else from `more_durations`. `fields` says where
    each value lies, as in "video=vid_name,start=ts[0],end=ts[1]", and `unit` is that of the times, as in "ms" or
    "frames:25". Known layouts need neither. `encoding` is that of a file that is not UTF, in place of a guess.
    """
    path = files.absolute(path)
    given = selection.parse_fields(fields, layouts.ROLES)
    time_unit = units.Unit.parse(unit)
    parts = documents.per_video_files(path)
    readings = [layouts.read_layout(text.read_text(part, encoding), given, time_unit) for part in parts or [path]]
    rows = [row for reading in readings for row in reading.rows]
    notes = list(dict.fromkeys(note for reading in readings for note in reading.notes))
    if len(rows) > text.MAX_ROWS:
        raise CaemError(f"{path} has more than the limit of {text.MAX_ROWS:,} queries. Split it.")
    if not rows:
        raise CaemError(f"{path} holds no queries. See docs/data.md for the layouts.")
    lengths = _video_durations(path, rows, duration_files, more_durations, encoding)
    if time_unit.relative:
        rows = _in_seconds(path, rows, lengths)
    notes += _doubts(path, rows, lengths, time_unit)
    has_ids = all(row.qid is not None for row in rows)
    labelled = any(row.windows and not row.absent for row in rows)
    if not labelled:  # Test files fill in the times that they keep secret with blanks.
        rows = [row._replace(absent="") for row in rows]
    if has_ids:
        rows = merge_repeated_ids(path, rows)

    queries = []
    dropped = []
    unclipped = {}
    every_row = []
    for index, row in enumerate(rows):
        duration = lengths[row.video] if row.duration is None else row.duration
        qid = row.qid if has_ids and row.qid is not None else index
        query = Query(qid, row.video, row.sentence, duration, row.windows, row.split, row.saliency or ())
        if row.absent and tokenise(row.sentence):
            query = query._replace(windows=(), saliency=(), absent=row.absent)
        elif reason := why_unusable(row, duration, labelled=labelled, clip=clip):
            dropped.append(Dropped(query, row.place, reason))
        else:
            usable = tuple(_clipped(window, duration) for window in query.windows if not _fault(window, duration))
            if clip and usable != query.windows:
                unclipped[qid] = query.windows
                query = query._replace(windows=usable)
            queries.append(query)
        every_row.append(query)
    if not queries:
        is_absent = dropped[0].query.windows == ((0, 0),)
        hint = f" A file of absent queries goes with {argument('absent')}." if is_absent else ""
        raise CaemError(f"{path}: none of its {len(rows)} rows is usable, such as {dropped[0]}. Mend the file.{hint}")
    clipped = [query for query in queries if query.qid in unclipped]
    absent = [query for query in every_row if query.absent]
    if absent:
        notes.append(f"{len(absent):,} rows have no moment, and count as queries that are absent from their video.")
    notes = [f"{os.path.basename(path)}: {note}" for note in notes]
    return Annotations(
        path, queries, clipped, dropped, has_ids, readings[0].layout, notes, unclipped, absent, every_row
    )


def read_absent(paths: Sequence[files.Path], encoding: str = "") -> list[Query]:
    """Queries that are not in their video. Each file is a set, in which every row counts, even a repeated one."""
    queries = []
    stems = [path.stem for path in paths]
    for path in paths:
        rows = layouts.read_layout(_read_text(path, encoding), {}, Unit("")).rows
        if wordless := [row.place for row in rows if not tokenise(row.sentence)]:
            logger.warning("%s: queries without words are left out (%s).", path, some_of(wordless, 3))
        name = path.stem if stems.count(path.stem) == 1 else f"{path.parent.name}/{path.name}"
        own = [
            Query(f"{name}_{n}" if row.qid is None else row.qid, row.video, row.sentence, math.nan, (), absent=name)
            for n, row in enumerate(rows)
            if tokenise(row.sentence) and set(row.windows) <= {(0, 0)}
        ]
        if not own:
            raise CaemError(f"{path} holds no absent query. Give each a video and a sentence, and no moment.")
        queries += own
    return queries


def why_unusable(row: Row, duration: float, *, labelled: bool = True, clip: bool = True) -> str:
    """Why the row is dropped, or nothing. A duration of NaN is unknown."""
    if labelled and not row.windows:
        return "no start or end"
    if duration <= 0:
        return "the duration is not above 0"
    if clip and not tokenise(row.sentence):
        return "no words in the query"
    faults = [_fault(window, duration) for window in row.windows]
    return faults[0] if clip and faults and all(faults) else ""


def _in_seconds(path: files.Path, rows: list[Row], lengths: Mapping[str, float]) -> list[Row]:
    if unknown := sorted(video for video, length in lengths.items() if math.isnan(length)):
        raise CaemError(
            f"{path}: its times are shares of the video, but no duration is known for {some_of(unknown, 3)}. Add a "
            f"duration column, or give {reading_argument('durations')}."
        )
    converted = []
    for row in rows:
        length = row.duration or lengths.get(row.video, 0.0)
        windows = tuple((round(a * length, 9), round(b * length, 9)) for a, b in row.windows)
        converted.append(row._replace(windows=windows))
    return converted


def _doubts(path: files.Path, rows: list[Row], lengths: Mapping[str, float], unit: units.Unit) -> list[str]:
    """Refuses times that cannot be seconds, unless the user gave the unit. A lesser doubt becomes a note."""
    pairs = [(end, lengths.get(row.video, math.nan)) for row in rows if not row.absent for _, end in row.windows]
    doubt = units.doubt_about(*np.reshape(pairs, (-1, 2)).T)
    if doubt is None:
        return []
    if unit.name:
        return [f"Read as {unit.name}, {doubt.sign}. Check the unit and the durations."] if doubt.certain else []
    if doubt.certain:
        raise CaemError(f"{path}: {doubt.message()}")
    return [doubt.message()]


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
    encoding: str,
) -> dict[str, float]:
    stated: dict[str, float] = {}
    for row in rows:
        if row.duration is None or row.duration <= 0:
            continue
        first = stated.setdefault(row.video, row.duration)
        if abs(first - row.duration) > DURATION_TOLERANCE * first:
            raise CaemError(
                f"{path}, {row.place}: the video {row.video} lasts {row.duration:g} s here and {first:g} s above. The "
                "duration is the whole video's, not the moment's; correct it or remove the column. If the rows are "
                f"clips of a longer video, name the clip's id with {argument('fields', 'video=PATH')}."
            )
    lacking = {row.video for row in rows if row.duration is None} - set(stated)
    if not lacking:
        return stated
    folder = path if path.is_dir() else path.parent
    beside = (file for file in files.visible_files(folder) if is_durations_file(file) and file != path)
    for source in (read_durations(duration_files or list(beside), encoding), more()):
        ids = VideoIds(source, f"The durations for {path}")
        stated |= {video: source[name] for video in lacking - set(stated) if (name := ids.find(video))}
    return dict.fromkeys(lacking, float("nan")) | stated


def merge_repeated_ids(path: files.Path, rows: list[Row]) -> list[Row]:
    """A table gives a query several windows by repeating its id. An absent query may repeat any id."""
    merged: dict[str | int, Row] = {}
    present = {(str(row.qid), row.video, row.sentence) for row in rows if not row.absent}
    for index, row in enumerate(rows):
        if row.absent:
            merged |= {} if (str(row.qid), row.video, row.sentence) in present else {index: row}
            continue
        first = merged.setdefault(str(row.qid), row)
        if first is row:
            continue
        if (first.video, first.sentence) != (row.video, row.sentence):
            raise CaemError(
                f"{path}, {row.place}: the id {quoted(row.qid)} already names another query ({first.place}). Give each "
                f"query its own id, or leave the ids unread with {reading_argument('fields', 'qid=')}."
            )
        merged[str(row.qid)] = first._replace(windows=tuple(dict.fromkeys(first.windows + row.windows)))
    return list(merged.values())


def read_queries(path: files.PathLike, encoding: str = "") -> list[str]:
    """One query a line, a table with a query column, or JSON of sentences or of objects with a query."""
    path = files.absolute(path)
    file = _read_text(path, encoding)
    if text.looks_like_json(file.content) or file.path.suffix.lower() in (".csv", ".tsv"):
        found = _select_plainly(file, ("query",), known.QUERIES)
        placed = [(record.place, record.values.get("query")) for record in found.records]
    else:
        placed = [(f"line {number}", line) for number, line in text.numbered_lines(path, file.content) if line.strip()]
        if fields.spells(str(placed[0][1]), "query"):
            del placed[0]
    queries = []
    for place, value in placed:
        with fields.at(path, place):
            queries.append(layouts.sentence(value))
            if not any(map(str.isalnum, queries[-1])):
                raise fields.BadValue(f"the query {quoted(value)} has no words. Describe the moment in a sentence")
    if not queries:
        raise CaemError(f"{path} holds no queries. Write one on each line.")
    return queries
