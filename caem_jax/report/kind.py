"""A report, for the rule on outputs."""

from caem_jax.storage.outputs import Kind

REPORT = Kind(
    "a report",
    lambda folder: b"<title>caem-jax report" in (folder / "index.html").read_bytes(),
    ("index.html", "tables", "figures"),
)
