"""The layout of a run folder and of a folder of seeds, and the rule that one folder holds one run."""

import collections
import contextlib
import json
import logging
from collections.abc import Sequence
from typing import Any

from caem_jax import files
from caem_jax.config.settings import Difference, Layer, Settings
from caem_jax.errors import CaemError, argument
from caem_jax.storage import source_code
from caem_jax.storage.model_folder import read_saved_model
from caem_jax.storage.outputs import MODEL, RUN, OutputKind, has_keys

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # 2 added config keys and fingerprints, which format 1 does without, and 3 the code
_FINGERPRINTS = {
    "saliency": "the saliency in data.annotations",
    "splits": "the split of each video in data.annotations",
}


class RunFolder:
    """The files of one run, and whether a config is that of the run which they hold."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.json"
        self.examples_file = self.path / "examples.json"
        self.log_file = self.path / "log.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.submission = self.path / "submission"
        self.assets = self.path / "assets"  # a model folder without weights, to export any checkpoint

    def predictions(self, split: str) -> files.Path:
        return self.path / "predictions" / f"{split}.jsonl"

    def truth(self, split: str) -> files.Path:
        return self.path / "truth" / f"{split}.jsonl"

    @property
    def finished(self) -> bool:
        """Metrics are written last."""
        return self.metrics_file.exists()

    def _stored(self) -> dict[str, Any]:
        if not self.path.is_dir() or not self.config_file.exists():
            raise CaemError(
                f"{self.path} is not a run folder: it has no config.json. Give a folder that `train` wrote."
            )
        stored = files.read_versioned_json(self.config_file, FORMAT_VERSION)
        if not isinstance(stored.get("fingerprints"), dict):
            raise CaemError(f"{self.config_file} is damaged or was not written by caem-jax. Restore it from a copy.")
        return stored

    def settings(self) -> Settings:
        beside = ("format_version", "fingerprints", "code")
        return Settings.from_stored({name: value for name, value in self._stored().items() if name not in beside})

    def fingerprints(self) -> dict[str, str]:
        return self._stored()["fingerprints"]

    def log(self) -> list[dict[str, Any]]:
        """The log's records, less any line that is cut short or damaged."""
        records = []
        for line in self.log_file.read_bytes().splitlines() if self.log_file.exists() else ():
            with contextlib.suppress(ValueError, TypeError):
                record = dict(json.loads(line))
                if {"step", "epoch", "split"} <= record.keys():
                    records.append(record)
        return records

    def metrics(self) -> dict[str, Any]:
        self._stored()
        if not self.finished:
            raise CaemError(f"The run in {self.path} has not finished. Run its train command again.")
        return files.read_versioned_json(self.metrics_file, FORMAT_VERSION)

    def steps(self) -> list[int]:
        """Those with a checkpoint."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def _begun_with(self) -> Settings | None:
        """The config of the run here, if there is one. Its checkpoints know it even when config.json is gone."""
        if not RUN.wrote(self.path):
            return None
        return self.settings() if self.config_file.exists() else self.last_saved_with()

    def last_saved_with(self) -> Settings | None:
        """The config in the newest checkpoint whose record can be read."""
        for step in reversed(self.steps()):
            with contextlib.suppress(OSError, ValueError):
                record = json.loads((self.checkpoints / str(step) / "record" / "metadata").read_bytes())
                return Settings.from_stored(record["config"])
        return None

    def other_length(self, settings: Settings) -> list[Difference]:
        """How `settings` make the run here longer or shorter."""
        stored = self._begun_with()
        return [difference for difference in stored.differences(settings) if difference.key.may_grow] if stored else []

    def _origin(self) -> dict[str, Any]:
        """Its fingerprints and its code, which its assets know even when config.json is gone."""
        if self.config_file.exists():
            return self._stored()
        return json.loads((self.assets / "model.json").read_bytes())["origin"] if MODEL.wrote(self.assets) else {}

    def code(self) -> list[dict[str, Any]]:
        """The record of each code that has trained it, in order."""
        return self._origin().get("code", [source_code.UNRECORDED])

    def has_a_whole_model(self) -> bool:
        with contextlib.suppress(CaemError):
            return bool(read_saved_model(self.model))
        return False

    def with_its_former_values(self, settings: Settings) -> Settings:
        """A run keeps the values that it began with, where a default or the order of values has changed since."""
        stored = self._begun_with()
        if stored is None:
            return settings
        old_order: dict[str, Any] = {}
        for layer in settings.layers if self.code()[0] == source_code.UNRECORDED else ():
            old_order |= layer.formerly or layer.values
        chosen = settings.chosen_keys()
        kept = {}
        for key, old, _ in stored.differences(settings):
            if old is not None and (old == old_order.get(key.name) or (old == key.formerly and key.name not in chosen)):
                kept[key.name] = old
        if overruled := [f"{name}={old}" for name, old in kept.items() if name in chosen]:
            logger.warning(
                "The run in %s began when variants overruled a config file, and keeps %s. For your file's values, "
                f"choose a new {argument('workdir')}.",
                self.path,
                ", ".join(overruled),
            )
        return settings.under(Layer("the stored run", kept))

    def refuse_another_run(self, settings: Settings, fingerprints: dict[str, str] | None = None) -> None:
        """Raises if the folder belongs to another config, or to other data where fingerprints are given."""
        if self.path.exists() and not self.path.is_dir():
            raise CaemError(f"{self.path} is a file. Give a folder as {argument('workdir')}.")
        stored = self._begun_with()
        if stored is None:
            return
        known = self._origin().get("fingerprints", {})
        changed = [name for name, value in known.items() if (fingerprints or {}).get(name, value) != value]
        has_other_classes = self.finished and source_code.changed_classes(self.code()[-1], settings)
        keys = [difference for difference in stored.differences(settings) if difference.key.on_resume != "any"]
        if changed or has_other_classes or any(key.on_resume == "same" and not key.may_grow for key, _, _ in keys):
            differences = [f"{key.name} ({old!r} there, {new!r} here)" for key, old, new in keys]
            # Other labels bring other videos and words with them, so the annotations alone are to blame.
            culprits = [name for name in changed if name in ("annotations", "splits")][:1] or changed
            differences += [_FINGERPRINTS.get(name, f"the content of data.{name}") for name in culprits]
            if has_other_classes:
                differences.append("the code of your own classes")
            raise CaemError(
                f"{self.path} holds another run, which differs in {'; '.join(differences)}. Choose a new "
                f"{argument('workdir')}, or repeat that run's settings."
            )

    def warn_of_other_code(self, settings: Settings) -> None:
        has_trained = RUN.wrote(self.path) and (self.finished or self.steps())
        if has_trained and (change := source_code.describe_change(self.code()[-1], settings)):
            outcome = "Its scores are the old code's" if self.finished else "It goes on with the new code"
            remedy = f"To train afresh, choose a new {argument('workdir')}."
            logger.warning("The run in %s %s %s. %s", self.path, change, outcome, remedy)

    def write_config(self, settings: Settings, origin: dict[str, Any]) -> None:
        files.write_json(self.config_file, {"format_version": FORMAT_VERSION} | origin | settings.to_json())

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return files.locked(
            self.path / ".lock",
            f"Another process is training in {self.path}. Wait for it, or choose a new {argument('workdir')}.",
        )


SEEDS_FORMAT_VERSION = 1
SEEDS = OutputKind("a folder of seeds", lambda folder: has_keys(folder / "seeds.json"), ("seeds.json",))


def seed_folder(parent: files.PathLike, seed: int) -> files.Path:
    return files.absolute(parent) / f"seed_{seed}"


class SeedsFolder:
    """The parent of the run folders of seeds that train together."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self._marker = self.path / "seeds.json"

    def run_folders(self, seeds: Sequence[int]) -> dict[int, files.PathLike]:
        if not seeds:
            raise CaemError(f"No seed was given. Give one or more, as in {argument('seeds', [0, 1, 2])}.")
        if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
            raise CaemError(
                f"{argument('seeds')} has {repeated[0]} more than once, and each seed has one run folder. Remove the "
                "repeat."
            )
        if self.path.exists() and not self.path.is_dir():
            raise CaemError(f"{self.path} is a file. Give a folder as {argument('workdir')}.")
        if SEEDS.wrote(self.path.parent) and self.path.name.startswith("seed_"):
            raise CaemError(
                f"{self.path} is one seed's run. With {argument('seeds')}, give {self.path.parent} as "
                f"{argument('workdir')}."
            )
        if RUN.wrote(self.path):
            raise CaemError(
                f"{self.path} holds a single run, and {argument('seeds')} needs a folder for seed_{seeds[0]} and the "
                f"others. Choose a new {argument('workdir')}, or leave out {argument('seeds')} to resume that run."
            )
        return {seed: seed_folder(self.path, seed) for seed in seeds}

    def mark(self) -> None:
        files.write_json(self._marker, {"format_version": SEEDS_FORMAT_VERSION})

    def refuse_a_single_run(self) -> None:
        if SEEDS.wrote(self.path):
            found = sorted(int(number) for entry in self.path.glob("seed_*") if (number := entry.name[5:]).isdecimal())
            raise CaemError(
                f"{self.path} holds the runs of several seeds. Add {argument('seeds', list(found or [0]))} to resume "
                f"them, or choose a new {argument('workdir')}."
            )
