"""The layout of a run folder, and the rule that one folder holds one run."""

import contextlib
import json
import logging
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading, schema
from caem_jax.config.flat import flatten
from caem_jax.errors import CaemError
from caem_jax.storage.model_folder import load_model
from caem_jax.storage.output_kinds import MODEL
from caem_jax.storage.outputs import RUN

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 2 added config keys and fingerprints, which format 1 does without
_FINGERPRINTS = {"splits": "the split of each video in data.annotations", "code": "the code of your own classes"}


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.json"
        self.examples_file = self.path / "examples.json"
        self.log_file = self.path / "log.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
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

    def config(self) -> ConfigDict:
        stored = self._stored()
        return loading.from_stored({k: v for k, v in stored.items() if k not in ("format_version", "fingerprints")})

    def fingerprints(self) -> dict[str, str]:
        return self._stored()["fingerprints"]

    def log(self) -> list[dict[str, Any]]:
        """The log's records, less any line that is cut short or damaged."""
        records = []
        for line in self.log_file.read_bytes().splitlines() if self.log_file.exists() else ():
            with contextlib.suppress(ValueError, TypeError):
                if {"step", "epoch", "split"} <= (record := dict(json.loads(line))).keys():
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

    def _newest_record(self) -> dict[str, Any]:
        records = (self.checkpoints / str(step) / "record" / "metadata" for step in reversed(self.steps()))
        for path in records:
            with contextlib.suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
        return {}

    def _begun_with(self) -> ConfigDict | None:
        """The config of the run here, if there is one. Its checkpoints know it even when config.json is gone."""
        if not RUN.wrote(self.path):
            return None
        return self.config() if self.config_file.exists() else loading.from_stored(self._newest_record()["config"])

    def _known_fingerprints(self) -> dict[str, str]:
        if self.config_file.exists():
            return self.fingerprints()
        description = self.assets / "model.json"
        return json.loads(description.read_bytes())["origin"]["fingerprints"] if MODEL.wrote(self.assets) else {}

    def has_a_whole_model(self) -> bool:
        with contextlib.suppress(CaemError):
            return bool(load_model(self.model))
        return False

    def with_its_former_values(self, config: ConfigDict) -> ConfigDict:
        """A run keeps the behaviour that it began with, where a key's default has changed since."""
        if (stored := self._begun_with()) is None:
            return config
        keys = schema.declared_keys().values()
        kept = {
            key.name: key.formerly
            for key in keys
            if stored[key.name] == key.formerly and config[key.name] == key.default
        }
        return loading.with_overrides(config, kept)

    def refuse_another_run(self, config: ConfigDict, fingerprints: dict[str, str] | None = None) -> None:
        """Raises if the folder belongs to another config, or to other data where fingerprints are given."""
        if self.path.exists() and not self.path.is_dir():
            raise CaemError(f"{self.path} is a file. Give a folder as --workdir.")
        if (stored := self._begun_with()) is None:
            return
        old, new = (flatten(values.to_dict()) for values in (stored, config))
        changed = [
            key for key, value in self._known_fingerprints().items() if (fingerprints or {}).get(key, value) != value
        ]
        if "code" in changed and not self.finished:
            changed.remove("code")
            if self.steps():
                logger.warning(
                    "Your code has changed since the run in %s began. It goes on with the new code.", self.path
                )
        keys = [key for key in schema.differences(old, new) if key.on_resume != "any"]
        if changed or any(key.on_resume == "same" for key in keys):
            differences = [f"{key.name} ({old.get(key.name)!r} there, {new.get(key.name)!r} here)" for key in keys]
            # Other labels bring other videos and words with them, so the annotations alone are to blame.
            culprits = [name for name in changed if name in ("annotations", "splits")][:1] or changed
            differences += [_FINGERPRINTS.get(name, f"the content of data.{name}") for name in culprits]
            raise CaemError(
                f"{self.path} holds another run, which differs in {'; '.join(differences)}. "
                "Choose a new --workdir, or repeat that run's settings."
            )

    def write_config(self, config: ConfigDict, fingerprints: dict[str, str]) -> None:
        files.write_json(
            self.config_file,
            {"format_version": FORMAT_VERSION, "fingerprints": fingerprints} | config.to_dict(),
        )

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return files.locked(
            self.path / ".lock",
            f"Another process is training in {self.path}. Wait for it, or choose a new --workdir.",
        )
