"""A still picture from a file, as a viewer shows it."""

import io
import warnings
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, import_extra
from caem_jax.readers.text import require_file

MAX_BYTES = 100 << 20
MAX_PIXELS = 64_000_000
# Pillow knows more, but would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_ENOUGH = (1024, 1024)  # A large JPEG is decoded at a fraction of its size, but no smaller than this.


def read_picture(source: bytes | files.PathLike, name: str = "The picture") -> Any:
    """An upright RGB `PIL.Image`, with white behind what is transparent. Messages call bytes by `name`."""
    if not isinstance(source, bytes):
        name = str(files.absolute(source))
        source = _content(files.absolute(source))
    too_large = CaemError(
        f"{name} is larger than the limit of {MAX_BYTES >> 20} MB or {MAX_PIXELS // 10**6} megapixels. Scale it down."
    )
    if len(source) > MAX_BYTES:
        raise too_large
    pil = import_extra("PIL.Image", "video", "Reading a picture")
    pil.init()
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, which are checked here, and of odd tags
            picture = pil.open(io.BytesIO(source), formats=[kind for kind in _FORMATS if kind in pil.OPEN])
            picture.draft(None, _ENOUGH)
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            return _as_shown(picture)
    except pil.DecompressionBombError:
        raise too_large from None
    except pil.UnidentifiedImageError:
        raise CaemError(f"{name} is not a picture in a known format. Give a JPEG, PNG or WebP file.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise CaemError(f"{name} is damaged ({error}). Check that it opens, or get it again.") from error


def _content(path: files.Path) -> bytes:
    try:
        require_file(path)
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CaemError(f"{path} cannot be read ({error.strerror}). Check the drive and the permissions.") from error


def _as_shown(picture: Any) -> Any:
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8, and not scale them.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
