"""What a model makes of TCA's edits, its attention, and the notebook that draws them."""

import numpy as np
import pytest
from helpers import mixed_batches, read_json

from caem_jax.evaluation.examples import tca_examples


def test_a_run_without_a_long_event_stores_both_edits(tiny_run):
    short, long = read_json(tiny_run / "examples.json")["tca"]
    assert [(each["kind"], each["is_excerpt"]) for each in (short, long)] == [("short", False), ("long", True)]
    (start, end), moved = short["moments"]
    assert moved == pytest.approx([start + 0.7 * (1 - end), end + 0.7 * (1 - end)])
    (start, end), moved = long["moments"]
    # ρ₂ = 0.7 · 3 · 0.6 goes in front.
    assert end - start == pytest.approx(0.6) and moved == pytest.approx([(start + 1.26) / 2.26, (end + 1.26) / 2.26])


@pytest.mark.parametrize(("rule", "kinds"), [("paper", ["short", "long"]), ("release", ["short"])])
def test_the_examples_of_tca_are_whole_videos_where_the_data_has_both_kinds(rule, kinds):
    examples = tca_examples(mixed_batches(overrides={"tca.rule": rule})[2])
    assert [example["kind"] for example in examples] == kinds
    for example in examples:
        assert not example["is_excerpt"] and (np.ptp(example["moments"][0]) >= 0.5) == (example["kind"] == "long")
