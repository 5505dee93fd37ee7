"""The figures that the paper and its supplement print (Jiang et al., ACM MM 2024). None is ours."""

import csv
import importlib.resources
from collections.abc import Sequence
from typing import NamedTuple

from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.evaluation.tables import Cell, Estimate

DISCOUNTED = ("dR@1,IoU=0.5", "dR@1,IoU=0.7")
RECALL = ("R@1,IoU=0.5", "R@1,IoU=0.7")
SPLIT_NAMES = {"test_iid": "IID", "test_ood": "OOD", "test_trivial": "Trivial", "novel_word": "Novel"}
NETWORKS = {"matcher": "CAEM", "release": "CAEM", "tan2d": "2D-TAN", "vslnet": "VSLNet"}  # by backbone
_ADDED = ("TCA", "CAF")  # to other networks

Column = tuple[str, str]  # a split and a metric


class PublishedRow(NamedTuple):
    method: str
    venue: str  # empty for the rows of the paper's ablations
    features: str
    figures: dict[Column, float]

    def cells(self, columns: Sequence[Column]) -> list[Cell]:
        return [Estimate(self.figures[column], digits=2) if column in self.figures else "" for column in columns]


def joined_parts(parts: Sequence[str]) -> str:
    """Semantic consistency learning is the paper's name for two of its losses together."""
    return " / ".join(parts).replace("L_cl / L_mlm", "SCL")


def paper_name(network: str, parts_off: Sequence[str]) -> str:
    """As in "CAEM w/o CAF" and "2D-TAN + TCA"."""
    if network != "CAEM":
        network = " + ".join([network, *(part for part in _ADDED if part not in parts_off)])
        parts_off = [part for part in parts_off if part not in _ADDED]
    return f"{network} w/o {joined_parts(parts_off)}" if parts_off else network


def paper_splits(benchmark: str) -> tuple[str, str]:
    """The plain split and the shifted one."""
    return ("test_trivial", "novel_word") if benchmark.endswith("_cg") else ("test_iid", "test_ood")


def paper_columns(benchmark: str, metrics: Sequence[str]) -> list[Column]:
    return [(split, metric) for metric in metrics for split in paper_splits(benchmark)]


def spelt(metric: str) -> str:
    return metric.replace(",", ", ")


def paper_header(columns: Sequence[Column]) -> list[str]:
    return [f"{spelt(metric)}\n{SPLIT_NAMES[split]}" for split, metric in columns]


def _features(benchmark: str) -> str:
    return "I3D" if benchmark.startswith("charades") else "C3D"


def published_rows(benchmark: str) -> dict[str, PublishedRow]:
    """By method, in the paper's order. There are none for a benchmark that the paper does not use."""
    splits = dict(zip(("plain", "shifted"), paper_splits(benchmark), strict=True))
    text = importlib.resources.files("caem_jax.evaluation").joinpath("published.csv").read_text(encoding="utf-8")
    header, *lines = csv.reader(text.splitlines())
    columns = [(splits[kind], metric) for metric, kind in map(str.split, header[3:])]
    rows = {}
    for _, method, venue, *values in (line for line in lines if line[0] == benchmark):
        features = _features(benchmark) if "CAEM" in method or "CAF" in method else "not stated"
        figures = {column: float(value) for column, value in zip(columns, values, strict=True) if value}
        rows[method] = PublishedRow(method, venue, features, figures)
    return rows


def provenance(benchmark: str) -> str:
    return (
        f"The paper's rows are copied from Jiang et al. (2024), and are on the whole of {BENCHMARKS[benchmark].title}. "
        f"Its own rest on {_features(benchmark)} features, and it does not state those of each rival."
    )
