"""The paper's studies and the ablations of our own recipes, each a list of changes to a config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

NO_CL = {"loss.contrast": 0.0}
NO_MLM = {"loss.word": 0.0}
NO_SCL = NO_CL | NO_MLM
NO_RLM = {"model.offsets": False}
NO_CAF: dict[str, Any] = {"caf.enabled": False}
NO_TCA: dict[str, Any] = {"tca.probability": 0.0}
ALONE = NO_CAF | NO_TCA
NO_GATE = {"model.query_gate": False}
ABSOLUTE = {"model.positions": "absolute"}
NO_POOLING = {"model.pooled_cells": False}
NO_CONSENSUS = {"model.consensus": False, "loss.score": 10.0}
# What is left of `:robust` is its regularisation: averaged weights, the selection score and, with `:small`, its sizes.
PAPERS_METHOD = NO_GATE | ABSOLUTE | NO_POOLING | NO_CONSENSUS | {"tca.rule": "paper", "caf.weight": 0.6}


class Arm(NamedTuple):
    """One setting of a study."""

    overrides: Mapping[str, Any] = {}
    variant: str = ""


_PHIS = [{"tca.probability": step / 10} for step in range(1, 10)]
_NO_EDITS: dict[str, Any] = NO_TCA | {"tca.surround": 0.0}
_ALIGNED_PARTS: list[dict[str, Any]] = [
    {f"model.{part}": False} for part in ("aligned", "directions", "change", "habit")
]

STUDIES: dict[str, list[Arm]] = {
    "main": [Arm(ALONE, "vslnet"), Arm(ALONE, "tan2d"), Arm()],
    "modules": [Arm(ALONE), Arm(NO_SCL | NO_CAF), Arm(NO_CAF), Arm(NO_SCL), Arm()],
    "objectives": [Arm(NO_RLM | NO_SCL), Arm(NO_SCL), Arm(NO_CL), Arm(NO_MLM), Arm()],
    "phi": [Arm(phi | branches) for branches in ({}, NO_CAF) for phi in _PHIS],
    # Every two-branch run saves its scores for λ from 0 to 2. The one-branch run is the line to beat.
    "lambda": [Arm(), Arm(NO_CAF)],
    "transfer": [Arm(changes, backbone) for backbone in ("tan2d", "vslnet") for changes in (ALONE, NO_CAF, {})],
    "detr": [Arm(changes, "detr") for changes in (ALONE, NO_CAF, {})],
    "robust": [
        Arm(),
        *(Arm(changes, "robust") for changes in (PAPERS_METHOD, NO_GATE, ABSOLUTE, NO_POOLING, NO_CONSENSUS, {})),
    ],
    "aligned": [Arm(changes, "aligned") for changes in (NO_CAF | _NO_EDITS, NO_CAF, _NO_EDITS, *_ALIGNED_PARTS, {})],
}
