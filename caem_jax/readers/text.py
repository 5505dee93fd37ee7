"""Opens text and JSON files as people save them, within stated limits."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError

MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 5_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_NESTING = 64

# UTF-32's mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x89HDF": "an HDF5 file, not text. Check which file goes with which flag",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
}


def require_file(path: files.Path) -> None:
    if not path.exists():
        raise CaemError(f"There is no file {path}. Check the path.")
    if path.is_dir():
        raise CaemError(f"{path} is a folder. Give one file.")


def wide_encoding(head: bytes) -> str | None:
    """The encoding that a file's first bytes show, if they show one."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:400:2].count(0), head[1:400:2].count(0)
    if max(even, odd) > len(head[:400]) / 4 and min(even, odd) < len(head[:400]) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def is_web_page(head: bytes) -> bool:
    return re.match(rb"\W*<(!doctype|html|\?xml)", head[:200].lower()) is not None


def refuse_web_page(path: files.Path, head: bytes) -> None:
    if is_web_page(head):
        raise CaemError(f"{path} is a web page, not data. Download the raw file again.")


def decode_line(line: bytes) -> str:
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def _without_wrapping(text: str) -> str:
    """Blanks the code fence and // comments around pasted data, so that line numbers hold."""
    if opening := re.match(r"(?:[ \t]*(?:(?:```|//).*)?\n)+", text):
        text = "\n" * opening[0].count("\n") + text[opening.end() :]
        return text.rstrip().removesuffix("```") if "```" in opening[0] else text
    return text


def read_text(path: files.Path) -> str:
    """A file's text with Unix line ends, from UTF-8, -16 or -32, or else Windows-1252."""
    require_file(path)
    if path.stat().length > MAX_FILE_BYTES:
        raise CaemError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20:,} MB. Split it.")
    content = path.read_bytes()
    for start, what in _NOT_TEXT.items():
        if content.startswith(start):
            raise CaemError(f"{path} is {what}.")
    refuse_web_page(path, content[:200])
    encoding = wide_encoding(content[:400])
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS:
        raise CaemError(f"{path} has more than the limit of {MAX_ROWS:,} lines. Split it.")
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise CaemError(f"{path}, byte {error.start}: broken {encoding} text. Save it as UTF-8.") from None
        # Line by line, since files that were joined together can mix the two.
        text = "".join(map(decode_line, content.splitlines(keepends=True)))
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\x00\x1a")
    if "\x00" in text:
        raise CaemError(f"{path} is not a text file. Save it as UTF-8 text.")
    text = _without_wrapping(text)
    if not text.strip():
        raise CaemError(f"{path} is empty. Check that it was saved or downloaded whole.")
    return text


def numbered_lines(path: files.Path, text: str) -> Iterator[tuple[int, str]]:
    """Every line, with its number from 1."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise line_too_long(path, number)
        yield number, line


def line_too_long(path: files.Path, number: int) -> CaemError:
    return CaemError(
        f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Put one record on a line."
    )


def looks_like_json(text: str) -> bool:
    return re.match(r"\s*(\{|\[\s*([\[{\]\"\d]|$))", text) is not None


def _check_nesting(path: files.Path, text: str) -> None:
    content = text.encode("utf-8", errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(content.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"')) & (marks != ord('"'))]
    steps = np.where((outside == ord("[")) | (outside == ord("{")), np.int8(1), np.int8(-1))
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise CaemError(f"{path} nests deeper than the limit of {MAX_NESTING} levels. Check that it is the right file.")


def json_values(path: files.Path, text: str) -> list[tuple[int, Any]]:
    """The values of a JSON or JSON-lines file, each with the line where it starts."""
    _check_nesting(path, text)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if merged.setdefault(key, value) is not value and merged[key] != value:
                raise ValueError(f"the key {key[:60]!r} comes twice with different values")
        return merged

    decoder, gap = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False), re.compile(r"[\s,]*")
    values: list[tuple[int, Any]] = []
    line, counted, place = 1, 0, 0
    while (place := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise CaemError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Mend it, or fetch the file again if it was cut short."
            ) from None
        except (ValueError, RecursionError) as error:
            raise CaemError(f"{path}, from line {line}: {error}. Mend the file.") from None
        values.append((line, value))
        if len(values) > 1 and place - counted > MAX_LINE_CHARACTERS:
            raise line_too_long(path, line)
        if len(values) > MAX_ROWS or (isinstance(value, list | dict) and len(value) > MAX_ROWS):
            raise CaemError(f"{path} has more than the limit of {MAX_ROWS:,} records. Split it.")
    return values
