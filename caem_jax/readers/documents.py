"""Opens any file of moments as plain lists and objects, so that one kind of path reaches into all of them."""

import contextlib
import dataclasses
import html
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields, table, text

_PER_VIDEO_SUFFIXES = (".srt", ".vtt", ".eaf")
_CHARADES_LINE = re.compile(r"^[ \t]*\S+[ \t]+[-+\d.,:]+[ \t]+[-+\d.,:]+[ \t]*##", re.MULTILINE)
_CUE = re.compile(r"^[ \t]*[\d:]+[.,]\d+[ \t]*-->", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Document:
    path: files.Path
    root: Any
    places: Sequence[str] = ()  # where each item of a root list stands in the file
    is_table: bool = False

    @property
    def video(self) -> str:
        """The video that the file is named after, as in clip.srt or clip.en.vtt."""
        return re.sub(r"\.[a-z]{2}(-[A-Za-z]{2,4})?$", "", self.path.stem)


def per_video_files(folder: files.Path) -> list[files.Path]:
    """The subtitle and ELAN files of a folder, which together are one set of annotations."""
    entries = files.visible_files(folder) if folder.is_dir() else []
    return [file for file in entries if file.suffix.lower() in _PER_VIDEO_SUFFIXES]


def read_document(path: files.Path, columns: Collection[str] = (), headed: bool = True) -> Document:
    """`columns` are names that mark a table's header, beside the usual ones. A table without one has lists as rows."""
    content = text.read_text(path)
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
        return _table(path, content, columns, headed)
    return Document(path, [row for _, row in placed], [place for place, _ in placed])


def _table(path: files.Path, content: str, columns: Collection[str], headed: bool) -> Document:
    def worth(names: tuple[str, ...]) -> tuple[int, int]:
        known = len(fields.names_by_role(names)) + sum(name in columns for name in names)
        return known if headed and known > 1 else 0, len(names) if known < 2 or not headed else 0

    line, separator, names = table.find_header(path, content, worth)
    rows: list[Any]
    if headed:
        cells = table.read_cells(path, content, line, separator, names)
        # Spaces keep a repeated name apart, and do not change the role that it spells.
        seen: dict[str, int] = {}
        keys = []
        for name in names:
            keys.append(name + " " * seen.get(name, 0))
            seen[name] = seen.get(name, 0) + 1
        rows = [{key: _cell(cell) for key, cell in zip(keys, row, strict=False) if key.strip()} for _, row in cells]
    else:
        cells = table.read_cells(path, content, 0, separator, tuple(f"[{index}]" for index in range(len(names))))
        rows = [list(map(_cell, row)) for _, row in cells]
    if not rows and not fields.names_by_role(names):
        rows, cells = [dict.fromkeys(names, "")], [(line, [])]
    return Document(path, rows, [f"line {number}" for number, _ in cells], is_table=True)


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
    import pysubs2

    # pysubs2 would take WebVTT's notes and cue names for the text of the cue above them.
    cues = [block[cue.start() :] for block in re.split(r"\n\s*\n", content) if (cue := _CUE.search(block))]
    kind = "srt" if re.match(r"\s*\d+:\d+:\d+", cues[0]) and "WEBVTT" not in content[:100] else "vtt"
    events = pysubs2.SSAFile.from_string("\n\n".join(cues), kind)
    if len(events) != (count := len(re.findall(r"^[ \t]*\d.*-->", content, re.MULTILINE))):
        raise CaemError(
            f"{path}: the times of only {len(events):,} of its {count:,} cues can be read. "
            "Write each as 00:01:05.500 --> 00:01:10.000."
        )
    for number, event in enumerate(events, 1):
        words = html.unescape(re.sub(r"<[\d:.]+>", "", event.plaintext))
        yield f"cue {number}", {"cue": words, "start_ms": event.start, "end_ms": event.end}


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
