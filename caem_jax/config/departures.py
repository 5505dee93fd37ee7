"""Tells how a run's values differ from the paper's, and where each came from."""

from caem_jax.config.settings import Settings
from caem_jax.config.variants import CONFIG_FILE, PRINTED
from caem_jax.errors import aligned
from caem_jax.keys import in_order, spelt

_NOT_OF_THE_METHOD = {"name", "seed", "data.benchmark"}


def describe_departures(settings: Settings) -> str:
    """A value that is the paper's has a row too, if it replaced one of the config file's."""
    hidden = (settings.unused_keys() | _NOT_OF_THE_METHOD) - settings.chosen_keys()
    values = {key.name: value for key, value in settings.listing() if key.name not in hidden}
    rows = []
    for key, value in in_order(settings.listing()):
        papers = PRINTED.get(key.name, key.default)
        source, replaced = _source(settings, key.name)
        is_data_file = key.is_path and key.name.startswith("data.")  # The report on the data names those.
        if key.name in values and (replaced or (value != papers and not is_data_file)):
            rows.append([f"  {key.name}={spelt(value)}", spelt(papers)[:20], source + replaced])
    if not rows:
        return "All its values are the paper's."
    table = aligned([["  value", "the paper's", "source"], *rows], left=3)
    lines = ["These values differ from the paper's, or replace the config file's:", table]
    if not values.get("loss.as_printed", True):
        lines.append("The paper's equations 5 to 7 are replaced here. The variant printed keeps them.")
    if values.get("loss.boundary"):
        lines.append("A boundary loss is added, as in the authors' code. The paper prints none.")
    return "\n".join(lines)


def _source(settings: Settings, name: str) -> tuple[str, str]:
    """The last layer that gives this key, and words for the file's value if that is another."""
    giving = [layer for layer in settings.layers if name in layer.values]
    if not giving:
        return "our default", ""
    last = giving[-1]
    in_files = [layer for layer in giving if layer.source.endswith((".py", CONFIG_FILE))]
    if not in_files or in_files[-1].values[name] == last.values[name]:
        return last.source, ""
    return last.source, f", in place of {spelt(in_files[-1].values[name])} in {in_files[-1].source}"
