"""The README.md of an exported model, which the hub shows as its card: its features, its scores and its limits."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from caem_jax import files
from caem_jax.config import parts
from caem_jax.evaluation.tables import Cell, Estimate, Table
from caem_jax.keys import class_name
from caem_jax.storage.model_folder import SavedModel
from caem_jax.storage.outputs import CARD, CARD_FILE, SEAL, sealed

logger = logging.getLogger(__name__)

_OPENING = f"""\
---
library_name: caem-jax
tags: [temporal-sentence-grounding, moment-retrieval, jax]
---
<!-- Once you edit this card, `caem export` leaves it alone. {SEAL} -->

# A model that finds moments in videos

Given a video's features and a sentence, it ranks the moments that the sentence describes.
It runs with caem-jax.

```python
import caem_jax

grounder = caem_jax.Grounder.load("hf://OWNER/NAME")  # or this folder
print(grounder.ground(features, "a person opens the door", duration=31.2)[0])
```
"""
_LIMITS = """\
### Limits

- It needs features of exactly the kind above. Others of the same width give answers that mean nothing.
- The scores hold for footage and sentences like those that it was trained on. Score it on your own labels with
  `caem evaluate` before you rely on it.
- It always names a best moment, even if the video holds none. A moment's score is not a probability.
- The terms of its training data, features and text encoder may apply to it. This card states no licence.
"""


def write_card(model: SavedModel, folder: files.Path) -> None:
    """A README.md that someone has written or edited stays."""
    path = folder / CARD_FILE
    if path.exists() and not CARD.wrote(path):
        logger.warning("%s is your own, so it stays and may show old scores. Delete it to get a new model card.", path)
        return
    files.write_text(path, sealed("\n".join([_OPENING, _facts(model).markdown(), _scores(model), _LIMITS])))


def _encoder(description: Mapping[str, Any]) -> str:
    """A card is published, so it names none of its author's folders."""
    name = description["model"]
    return os.path.basename(name) if os.path.isabs(name) else name


def _facts(model: SavedModel) -> Table:
    settings = model.settings
    features = model.features
    facts = {
        "Config": settings.name,
        "Backbone": class_name(settings.model.backbone.name),
        "Weights": f"{sum(array.size for array in model.weights.values()):,}",
        "Benchmark": class_name(settings.data.benchmark_part.name),
        "Features": f"{features['name']}, {model.sizes.feature_width} wide",
    }
    if extractor := features.get("extractor"):
        facts["Features made by"] = f"{_encoder(extractor)}, with {extractor['rows_per_second']:g} rows a second"
    if model.text_encoder is None:
        facts["Queries"] = f"vectors of {len(model.words):,} words; it knows no others"
    else:
        facts["Queries"] = _encoder(model.text_encoder) or "stored features; new queries need their encoder"
    if videos := model.training_videos():
        facts["Training videos"] = f"{len(videos):,}"
    if longest := features.get("longest_video"):
        facts["Longest training video"] = f"{longest:,.0f} s"
    if own := [class_name(path) for key, value in settings.listing() for path in parts.paths_in(key, value)]:
        facts["Its author's classes, which are not included"] = ", ".join(own)
    return Table("facts", "The model and its features", ["What", "Value"], [list(row) for row in facts.items()], [])


def _scores(model: SavedModel) -> str:
    splits = model.scores
    if not splits:
        return "### Scores\n\nNone were recorded for these weights and settings. `caem evaluate` gives them.\n"
    rows: list[list[Cell]] = [["queries", *(f"{int(scores['n']):,}" for scores in splits.values())]]
    for name in dict.fromkeys(name for scores in splits.values() for name in scores if name != "n"):
        values = (scores.get(name) for scores in splits.values())
        rows.append([name, *("" if value is None else Estimate(value, digits=2) for value in values)])
    notes = [f"These are of one run, with seed {model.settings.seed}. Val chose the weights, so its scores flatter."]
    notes += ["An IoU that equals a threshold counts as a hit."] * model.settings.scoring.rules.inclusive
    notes += model.origin.get("notes", [])
    return Table("scores", "Scores in percent", ["Metric", *splits], rows, notes).markdown()
