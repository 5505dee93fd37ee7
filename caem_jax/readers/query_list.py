"""Reads a file of queries about one video."""

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers import fields, known, layouts, text


def read_queries(path: files.PathLike, encoding: str = "") -> list[str]:
    """One query a line, a table with a query column, or JSON of sentences or of objects with a query."""
    path = files.absolute(path)
    file = text.read_text(path, encoding)
    file.log_notes()
    if text.looks_like_json(file.content) or file.path.suffix.lower() in (".csv", ".tsv"):
        found, records = layouts.read_plainly(file, ("query",), known.QUERIES)
        placed = [(found.place(record.node), record.values.get("query")) for record in records]
    else:
        placed = [(f"line {number}", line) for number, line in text.numbered_lines(path, file.content) if line.strip()]
        if fields.spells(str(placed[0][1]), "query"):
            del placed[0]
    queries = []
    for place, value in placed:
        with layouts.at(path, place):
            queries.append(layouts.sentence(value))
    if not queries:
        raise CaemError(f"{path} holds no queries. Write one on each line.")
    return queries
