"""A report's folder. It lists its own files, so that a new report replaces those and touches nothing else."""

import contextlib
import re
from collections.abc import Mapping

from caem_jax import files
from caem_jax.errors import CaemError

FORMAT_VERSION = 1
LISTING = ".report.json"
_OWN_FILE = re.compile(r"(tables|figures)/\w+\.(md|csv|tex|png|pdf)")
_FIRST_RELEASE = r"_(scores|paired|lambda|densities|phi|learning|by_position|cases_\w+|tca)\.\w+"


def is_report(folder: files.Path) -> bool:
    page = folder / "index.html"
    return page.exists() and not page.is_dir() and b"<title>caem-jax report</title>" in page.read_bytes()[:1000]


def _old_files(folder: files.Path) -> set[str]:
    with contextlib.suppress(OSError, CaemError, KeyError, TypeError):
        listed = files.read_versioned_json(folder / LISTING, FORMAT_VERSION)["files"]
        return {name for name in listed if _OWN_FILE.fullmatch(name)}
    if not is_report(folder):
        return set()
    # The first release kept no list, but its page names the benchmarks that its files are named after.
    benchmarks = re.findall(r"<h2>(\w+)</h2>", (folder / "index.html").read_bytes().decode(errors="replace"))
    names = (f"{part}/{file.name}" for part in ("tables", "figures") for file in (folder / part).glob("*"))
    own = re.compile(rf"\w+/({'|'.join(benchmarks)}){_FIRST_RELEASE}")
    return {name for name in names if own.fullmatch(name) and _OWN_FILE.fullmatch(name)}


def replace_report(folder: files.Path, contents: Mapping[str, bytes]) -> None:
    """Writes `contents` by their paths within the folder, and removes what only the last report had."""
    old = _old_files(folder)
    # Both reports' files are listed while both may exist, so that a stop in between leaves none forgotten.
    files.write_json(folder / LISTING, {"format_version": FORMAT_VERSION, "files": sorted({*old, *contents})})
    for name, content in contents.items():
        files.write_bytes(folder / name, content)
    for name in old - set(contents):
        (folder / name).unlink(missing_ok=True)
    files.write_json(folder / LISTING, {"format_version": FORMAT_VERSION, "files": sorted(contents)})
