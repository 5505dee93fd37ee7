"""Where an index lies, and which encoder it belongs to."""

import contextlib
import json
import math
import os
from typing import Any

from caem_jax import files
from caem_jax.encoders.extractor import Extractor, same_rows
from caem_jax.encoders.pretrained import DEFAULT_ENCODER
from caem_jax.errors import CaemError, argument
from caem_jax.search import DEFAULT_RATE, MAX_RATE
from caem_jax.search.index import records
from caem_jax.search.index.catalogue import CATALOGUE, FORMAT_VERSION, despite_damage
from caem_jax.search.index.store import IndexStore

DESCRIPTION = "caem-index.json"
_COPY = "rows/extractor.json"  # of the description's extractor, with a checksum


def cache_folder() -> files.Path:
    return files.user_cache() / "index"


def default_place(extractor: dict[str, Any]) -> files.Path:
    """One index for each encoder and rate, shared by all folders, so that a folder can move too."""
    return cache_folder() / files.digest(
        extractor | {"model": "", "rows_per_second": float(extractor["rows_per_second"])}
    )


def open_index(
    place: files.Path | None,
    encoder: str | None,
    rate: float | None,
    skip_still: bool | None = None,
    *,
    needed: dict[str, Any] | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
) -> tuple[IndexStore, Extractor]:
    """Opens or starts an index. What is not given comes from `needed`, else from the index, else from the defaults.

    `needed` is the extractor on whose rows a model was trained, or with which a feature file was begun.
    """
    if rate is not None and not (math.isfinite(rate) and 0 < rate <= MAX_RATE):
        raise CaemError(f"The rate must be above 0 and at most {MAX_RATE:g} rows a second, not {rate:g}.")
    if place is not None:
        _refuse_foreign(place)
    recorded = _recorded(place) if place else None
    usual = needed or recorded or {"model": DEFAULT_ENCODER, "rows_per_second": DEFAULT_RATE}
    encoder = encoder or usual["model"]
    if recorded and not os.path.isdir(os.path.expanduser(encoder)) and encoder != recorded["model"]:
        raise _of_another_encoder(place, recorded)  # before a long download
    extractor = Extractor(
        encoder,
        float(rate or usual["rows_per_second"]),
        revision=_pinned_revision(encoder, [needed, recorded]),
        batch_size=batch_size,
        dtype=dtype,
        skip_still=usual.get("skip_still", False) if skip_still is None else skip_still,
    )
    if recorded and not same_rows(recorded, extractor.description):
        raise _of_another_encoder(place, recorded)
    place = place or default_place(extractor.description)
    store = IndexStore(place, extractor.width, extractor.description["rows_per_second"])
    with files.locked(place / f".{DESCRIPTION}.lock"):
        files.make_private(place)  # It holds the names, the rows and the previews of videos that may be private.
        if _recorded(place) is None and place != default_place(extractor.description):
            for folder in ("rows", "drafts"):
                records.set_aside(place / folder, f"has lost its {DESCRIPTION}, and may be of another encoder")
        if records.read(place / _COPY) != extractor.description:
            records.write(place / _COPY, extractor.description)
        description = {"format_version": FORMAT_VERSION, "extractor": extractor.description}
        if _description(place) is None:
            records.set_aside(place / DESCRIPTION, "is damaged")
        if _description(place) != description:
            despite_damage(store.version)  # Opening the catalogue brings it to this format.
            files.write_json(place / DESCRIPTION, description)
    return store, extractor


def describe(extractor: dict[str, Any]) -> str:
    still = ", skipping still frames" if extractor.get("skip_still") else ""
    rate = float(f"{extractor['rows_per_second']:g}")
    fps = int(rate) if rate.is_integer() else rate
    return f"{extractor['model']} ({extractor['revision'][:8]}) at {argument('fps', fps)}{still}"


def _of_another_encoder(place: files.Path | None, recorded: dict[str, Any]) -> CaemError:
    return CaemError(
        f"{place} is an index of another encoder or rate: {describe(recorded)}. Use those, or give a new "
        f"{argument('index')}."
    )


def _pinned_revision(encoder: str, descriptions: list[dict[str, Any] | None]) -> str | None:
    """A hub model stays at the commit that it was indexed with, which also spares the network."""
    if os.path.isdir(os.path.expanduser(encoder)):
        return None
    in_cache = [_recorded(file.parent) for file in sorted(cache_folder().glob(f"*/{DESCRIPTION}"))]
    return next((made["revision"] for made in descriptions + in_cache if made and made["model"] == encoder), None)


def _refuse_foreign(place: files.Path) -> None:
    if files.is_remote(place):
        raise CaemError(f"{place} is in a bucket. Give a local folder for the index.")
    is_ours = any((place / name).exists() for name in (DESCRIPTION, _COPY, CATALOGUE))
    if place.exists() and not is_ours and (not place.is_dir() or files.visible_files(place)):
        raise CaemError(
            f"{place} holds something other than an index. Give a new or empty folder as {argument('index')}."
        )


def _recorded(place: files.Path) -> dict[str, Any] | None:
    """The index's extractor, or None if the index is new or nothing tells."""
    description = _description(place) or {}
    return records.read(place / _COPY) or description.get("extractor")


def _description(place: files.Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        content = json.loads((place / DESCRIPTION).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise CaemError(
                f"{place} is an index of a newer format. Upgrade caem-jax, or give another {argument('index')}."
            )
        describe(content["extractor"])
        return content if isinstance(content["extractor"]["model"], str) else None
    return None
