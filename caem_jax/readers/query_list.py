"""Reads a file of queries about one video."""

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers import fields, layouts, table, text


def read_queries(path: files.PathLike) -> list[str]:
    """One query a line, a table with a query column, or JSON of sentences or of objects with a query."""
    path = files.absolute(path)
    content = text.read_text(path)
    lines = [(f"line {number}", {"query": line}) for number, line in text.numbered_lines(path, content) if line.strip()]
    if text.looks_like_json(content):
        values = text.json_values(path, content)
        if isinstance(items := values[0][1], list) and all(isinstance(item, str) for item in items):
            values = [(values[0][0], [{"query": item} for item in items])]
        records = layouts.json_records(path, values)
    elif str(path).lower().endswith((".csv", ".tsv")):
        records = table.read_table(path, content, ("query",))
    else:
        records = lines[1:] if "query" in fields.find_roles((lines[0][1]["query"],)) else lines
    queries = []
    for place, record in records:
        with layouts.at(path, place):
            queries.append(layouts.sentence(record.get("query")))
    if not queries:
        raise CaemError(f"{path} holds no queries. Write one on each line.")
    return queries
