"""One pass over the features that finds faults and fingerprints the content. It is remembered on disk."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.features import Features


@dataclasses.dataclass(frozen=True)
class Scan:
    width: int
    rows: dict[str, int]
    fingerprint: str


def scan_features(features: Features, videos: Iterable[str]) -> Scan:
    """Reads every video once. The fingerprint follows the values, so a moved file keeps it."""
    videos = sorted(videos)
    memo = files.data_dir() / "caem_cache" / f"scan_{files.digest([1, features.signature(), videos])}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Scan(**json.loads(memo.read_bytes()))
    content, counts, width = hashlib.sha256(), {}, 0
    for video in tqdm(videos, "Checking features", unit="video", delay=2, disable=None, leave=False):
        rows = features.read(video)
        width = width or rows.shape[1]
        if rows.shape[1] != width:
            raise CaemError(
                f"{features.location}: {video} has shape {rows.shape}, but {videos[0]} is {width} wide. "
                "Rows must be time, and every video must have one width."
            )
        counts[video] = len(rows)
        content.update(f"{video}{rows.shape}".encode())
        content.update(np.ascontiguousarray(rows).data)
    scan = Scan(width, counts, content.hexdigest()[:16])
    files.write_text(memo, json.dumps(dataclasses.asdict(scan)))
    return scan
