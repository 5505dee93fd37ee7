"""One pass over the features that finds faults and fingerprints the content. It is remembered on disk."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.features import Features

_USUAL_WIDTHS = (400, 500, 512, 768, 1024, 1152, 1408, 1536, 2048, 2304, 4096)
_TRANSPOSE = "--config.data.transpose_features=true"


@dataclasses.dataclass(frozen=True)
class Scan:
    width: int
    rows: dict[str, int]
    fingerprint: str
    notes: list[str] = dataclasses.field(default_factory=list)  # what was mended, and what looks wrong


def scan_features(features: Features, videos: Iterable[str]) -> Scan:
    """Reads every video once. The fingerprint follows the values, so a moved file keeps it."""
    videos = sorted(videos)
    features.refuse_shared(videos)
    memo = files.data_dir() / "caem_cache" / f"scan_{files.digest([2, features.signature(), videos])}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Scan(**json.loads(memo.read_bytes()))
    content, width = hashlib.sha256(), 0
    counts: dict[str, int] = {}
    blank, held = [], []
    for video in tqdm(videos, "Checking features", unit="video", delay=2, disable=None, leave=False):
        rows = features.read(video)
        width = width or rows.shape[1]
        if rows.shape[1] != width:
            swapped = f" They may be stored as [width, time]; if so, give {_TRANSPOSE}."
            raise CaemError(
                f"{features.location}: {video} has shape {rows.shape}, but {videos[0]} is {width} wide. "
                "Rows must be time, and every video must have one width."
                + (swapped if len(rows) == counts[videos[0]] else "")
            )
        counts[video] = len(rows)
        if not (rows[0].any() and rows[-1].any()):
            blank.append(video)
        elif len(rows) > 3 and (rows[-3:] == rows[-1]).all():
            held.append(video)
        content.update(f"{video}{rows.shape}".encode())
        content.update(np.ascontiguousarray(rows).data)
    scan = Scan(
        width, counts, content.hexdigest()[:16], features.repairs() + _doubts(features.name, width, counts, blank, held)
    )
    files.write_text(memo, json.dumps(dataclasses.asdict(scan)))
    return scan


def _doubts(name: str, width: int, counts: dict[str, int], blank: list[str], held: list[str]) -> list[str]:
    """`blank` videos start or end with a row of zeros, and `held` ones end by repeating a row."""
    notes, lengths = [], set(counts.values())
    length = lengths.pop() if len(lengths) == 1 and len(counts) > 1 else 0
    if length in _USUAL_WIDTHS or (length >= 128 and length > width and width not in _USUAL_WIDTHS):
        notes.append(
            f"{name}: every video has {length:,} rows of {width:,} numbers, whatever its duration, so the arrays may "
            f"be transposed. If they are stored as [width, time], give {_TRANSPOSE}."
        )
    remedy = "If that is padding, remove it: rows are taken to span the video evenly."
    if blank:
        notes.append(f"{name}: {len(blank):,} videos start or end with rows of zeros ({some_of(blank, 3)}). {remedy}")
    if length and len(held) > len(counts) / 4:
        notes.append(f"{name}: {len(held):,} videos end by repeating a row ({some_of(held, 3)}). {remedy}")
    return notes
