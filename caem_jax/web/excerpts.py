"""Cuts long videos down to excerpts around their labels, since a model sees only a few dozen steps at once."""

import json
import math
from collections.abc import Mapping, Sequence

import h5py
import numpy as np

from caem_jax import files
from caem_jax.data.extraction import new_feature_file
from caem_jax.readers.annotations import Query

_TYPICAL_MOMENTS, _FEWEST_ROWS = 6, 32  # in an excerpt


def typical_seconds(queries: Sequence[Query]) -> float:
    return float(np.median([end - start for query in queries for start, end in query.windows]))


def write_excerpts(
    splits: Mapping[str, Sequence[Query]], whole: h5py.File, annotations: files.Path, features: files.Path
) -> None:
    """Writes the data of a run. Each label lies at a random place in its excerpt, and a short video stays whole."""
    extractor = json.loads(whole.attrs["caem_extractor"])
    rate, random, table = extractor["rows_per_second"], np.random.default_rng(0), []
    size = max(math.ceil(_TYPICAL_MOMENTS * typical_seconds(splits["train"]) * rate), _FEWEST_ROWS)
    with new_feature_file(features, extractor) as file:
        for split, queries in splits.items():
            for query in queries:
                rows, (start, end) = whole[query.video], query.windows[0]
                spare = max(size - (end - start) * rate - 1, 0)
                first = max(min(math.ceil(start * rate - 1 - random.uniform(0, spare)), len(rows) - size), 0)
                offset = first / rate
                duration = query.duration - offset if first + size >= len(rows) else size / rate
                if (name := f"{files.digest(query.video)}_{first}") not in file:
                    file[name] = rows[first : first + size]
                moment = {"start": start - offset, "end": min(end - offset, duration)}
                table.append({"video": name, "query": query.sentence, "duration": duration, "split": split} | moment)
    files.write_json(annotations, table)
