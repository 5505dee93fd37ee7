"""Opens any file of moments as plain lists and objects, so that one kind of path reaches into all of them."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import cues, fields, table, text
from caem_jax.readers.table import CsvTable

_PER_VIDEO_SUFFIXES = (".srt", ".vtt", ".eaf")
_CHARADES_LINE = re.compile(r"^[ \t]*\S+[ \t]+[-+\d.,:]+[ \t]+[-+\d.,:]+[ \t]*##", re.MULTILINE)
_CUE = re.compile(r"^[ \t]*[\d:]+[.,]\d+[ \t]*-->", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Document:
    path: files.Path
    root: Any
    places: Sequence[str] = ()  # where each item of a root list stands in the file
    table: CsvTable | None = None  # where the rows and their cells lie, if the file is a table

    @property
    def video(self) -> str:
        """The video that the file is named after, as in clip.srt or clip.en.vtt."""
        return re.sub(r"\.[a-z]{2}(-[A-Za-z]{2,4})?$", "", self.path.stem)


def per_video_files(folder: files.Path) -> list[files.Path]:
    """The subtitle and ELAN files of a folder, which together are one set of annotations."""
    entries = files.visible_files(folder) if folder.is_dir() else []
    return [file for file in entries if file.suffix.lower() in _PER_VIDEO_SUFFIXES]


def read_document(file: text.TextFile, worth: table.Worth, headed: bool = True) -> Document:
    """`worth` finds a table's header. A table that is not `headed` has lists as rows."""
    path, content, _ = file
    if text.looks_like_json(content):
        values = text.json_values(path, content)
        if len(values) == 1:
            return Document(path, values[0][1])
        return Document(path, [value for _, value in values], [f"line {line}" for line, _ in values])
    if "<ANNOTATION_DOCUMENT" in content[:400]:
        placed = list(_elan(path, content))
    elif _CHARADES_LINE.search(content[:2000]):
        placed = list(_charades_sta(path, content))
    elif _CUE.search(content[:20_000]):
        placed = list(_subtitles(path, content))
    else:
        return _table(path, table.read_table(path, content, worth, headed), headed)
    return Document(path, [row for _, row in placed], [place for place, _ in placed])


def _table(path: files.Path, found: CsvTable, headed: bool) -> Document:
    if not found.rows and not fields.names_by_role(found.columns):
        return Document(path, [dict.fromkeys(found.columns, "")], [f"line {found.header_line}"], found)
    rows: list[Any] = [list(map(_cell, row.cells)) for row in found.rows]
    if headed:
        named = [(index, name) for index, name in enumerate(found.columns) if name.strip()]
        rows = [{name: cells[index] for index, name in named} for cells in rows]
    return Document(path, rows, [f"line {row.line}" for row in found.rows], found)


def _cell(cell: str) -> Any:
    """pandas and VIA write lists and objects into cells, as JSON."""
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return table.unguarded(cell)


def _charades_sta(path: files.Path, content: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in text.numbered_lines(path, content):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        head, marks, words = line.partition("##")
        if not marks or len(parts := head.split()) != 3:
            raise CaemError(
                f"{path}, line {number}: {quoted(line)} is not of the form VIDEO START END##sentence. "
                "Mend or remove it."
            )
        yield f"line {number}", {"video": parts[0], "start": parts[1], "end": parts[2], "query": words}


def _subtitles(path: files.Path, content: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, cue in enumerate(cues.parse(path, content), 1):
        yield f"cue {number}", {"cue": cue.text, "start_ms": round(cue.start * 1000), "end_ms": round(cue.end * 1000)}


def _elan(path: files.Path, content: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        root = ElementTree.fromstring(content.strip())
    except ElementTree.ParseError as error:
        raise CaemError(f"{path} is not valid XML ({error}). Save it from ELAN again.") from None
    slots = {slot.get("TIME_SLOT_ID"): slot.get("TIME_VALUE") for slot in root.iter("TIME_SLOT")}
    for node in root.iter("ALIGNABLE_ANNOTATION"):
        start, end = (slots.get(node.get(f"TIME_SLOT_REF{number}")) for number in (1, 2))
        row = {"cue": node.findtext("ANNOTATION_VALUE", ""), "start_ms": start, "end_ms": end}
        yield f"annotation {node.get('ANNOTATION_ID')}", row
