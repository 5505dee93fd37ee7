"""The sums of the steps' metrics since the last log row. They stay on the device until they are logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int


class Tally(NamedTuple):
    sums: Float[Any, " names"]  # NaN for a name that the steps do not report
    steps: Int[Any, ""]
    diverged_at: Int[Any, ""]  # the first step with a metric that is not finite, or 0

    @classmethod
    def from_record(cls, names: Sequence[str], record: Mapping[str, Any]) -> "Tally":
        sums = [record.get("sums", {}).get(name, 0) for name in names]
        return cls(np.array(sums, np.float32), np.int32(record.get("steps", 0)), np.int32(0))

    def record(self, names: Sequence[str]) -> dict[str, Any]:
        """For a checkpoint, so that a resumed run logs the same rows."""
        sums = {name: value for name, value in zip(names, self.sums.tolist(), strict=True) if not math.isnan(value)}
        return {"sums": sums, "steps": int(self.steps)}

    def means(self, names: Sequence[str]) -> dict[str, float]:
        return {name: value / int(self.steps) for name, value in self.record(names)["sums"].items()}

    def add(
        self,
        names: Sequence[str],
        report: Mapping[str, Float[Array, ""]],
        step: Int[Array, ""],
        afresh: Bool[Array, ""],
    ) -> "Tally":
        is_finite = jnp.isfinite(jnp.stack(list(report.values()))).all()
        return Tally(
            jnp.where(afresh, 0, self.sums) + jnp.stack([report.get(name, jnp.nan) for name in names]),
            jnp.where(afresh, 0, self.steps) + 1,
            jnp.where(is_finite | (self.diverged_at > 0), self.diverged_at, step),
        )
