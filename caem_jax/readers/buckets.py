"""Keeps a local copy of features that lie in a bucket, where each of thousands of reads would be a request."""

import contextlib
import json
import os
import pathlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from caem_jax import files

DOWNLOADS_AT_ONCE = 32


def local_copy(path: files.Path, suffixes: Collection[str]) -> files.Path:
    """Of a file, or of a folder's files with these `suffixes`. One listing tells which are new or have changed."""
    import fsspec

    bucket, root = fsspec.core.url_to_fs(os.fspath(path))
    versions = {
        name: files.digest([info["size"], str(info.get("mtime")), info.get("generation")])
        for name, info in bucket.find(root, detail=True).items()
        if (name == root or os.path.splitext(name)[1].lower() in suffixes) and ".." not in name.split("/")
    }
    home = pathlib.Path(files.user_cache()) / "buckets" / files.digest(os.fspath(path))
    home.mkdir(0o700, parents=True, exist_ok=True)
    with files.locked(files.Path(home / ".lock")):
        record = home / ".versions.json"
        held = {}
        with contextlib.suppress(OSError, ValueError):
            held = json.loads(record.read_bytes())
        for name in [name for name in held if held[name] != versions.get(name) or not (home / name).exists()]:
            (home / name).unlink(missing_ok=True)
            del held[name]

        def fetch(name: str) -> None:
            with files.atomic_file(home / name, tidy=False) as partial:
                bucket.get_file(name, os.fspath(partial))
            held[name] = versions[name]

        missing = [name for name in versions if name not in held]
        try:
            with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
                fetched = pool.map(fetch, missing)
                list(tqdm(fetched, f"Copying {path}", len(missing), unit="file", delay=2, disable=None, leave=False))
        finally:
            files.write_json(record, held)
    return files.Path(home / root)
