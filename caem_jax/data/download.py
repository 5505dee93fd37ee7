"""Downloads a file once, and keeps it only if it is whole."""

import hashlib
import http.client
import logging
import urllib.request
import zipfile
from typing import NamedTuple

from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers import text

logger = logging.getLogger(__name__)


class Remote(NamedTuple):
    url: str
    sha256: str = ""
    git_blob: str = ""  # for a file known only by its id in its repository


def fetch(remote: Remote, folder: files.Path, config_key: str) -> files.Path:
    target = folder / remote.url.rsplit("/", 1)[-1]
    if target.exists():
        return target
    with files.locked(folder / f".{target.name}.lock"):
        if target.exists():
            return target
        logger.info("Downloading %s", remote.url)
        try:
            with files.atomic_file(target) as partial:
                _copy(remote.url, partial)
                _verify(remote, partial)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise CaemError(
                f"Could not download {remote.url} ({error}). Get it by hand and save it as {target}, "
                f"or set --config.{config_key}."
            ) from error
    return target


def _copy(url: str, target: files.Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
        expected, received = int(response.headers.get("Content-Length") or 0), 0
        with tqdm(total=expected or None, unit="B", unit_scale=True, delay=2, disable=None, leave=False) as bar:
            while chunk := response.read(1 << 20):
                if not received and text.is_web_page(chunk):
                    raise ValueError("the server sent a web page")
                file.write(chunk)
                received += len(chunk)
                bar.update(len(chunk))
    if received < expected:
        raise ValueError(f"only {received:,} of {expected:,} bytes arrived")


def checksum(remote: Remote, path: files.Path) -> str:
    """The file's checksum of the kind that `remote` pins."""
    start = hashlib.sha256() if remote.sha256 else hashlib.sha1(b"blob %d\0" % files.size(path))
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()  # type: ignore[arg-type]


def _verify(remote: Remote, path: files.Path) -> None:
    if pinned := remote.sha256 or remote.git_blob:
        if checksum(remote, path) != pinned:
            raise ValueError("its checksum is not the published file's")
    elif remote.url.endswith(".zip"):
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole zip archive")
