"""A report, for the rule on outputs."""

from caem_jax.report.folder import LISTING, is_report
from caem_jax.storage.outputs import Kind, has_keys

# The page is written last, so a report that was stopped half way has only its list of files.
REPORT = Kind(
    "a report",
    lambda folder: is_report(folder) if (folder / "index.html").exists() else has_keys(folder / LISTING, "files"),
    ("index.html", "tables", "figures"),
)
