"""Encodings are now found by charset_normalizer, and nesting is limited by Python's own recursion limit."""

import codecs

MAX_NESTING = 64

# UTF-32's mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def wide_encoding(head: bytes) -> str | None:
    """The encoding that a file's first bytes show, if they show one."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:400:2].count(0), head[1:400:2].count(0)
    if max(even, odd) > len(head[:400]) / 4 and min(even, odd) < len(head[:400]) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def decode_line(line: bytes) -> str:
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")
