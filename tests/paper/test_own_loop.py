"""The training loop of the docs, and the paper's names on several devices."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

SCRIPT = ROOT / "docs" / "train_caem.py"


def made_up(count, earliest, latest, seed):
    """Videos of 16 rows of noise, where 4 show one of four actions, and the query's only word names it."""
    random = np.random.default_rng(seed)
    action, first = random.integers(4, size=count), random.integers(earliest, latest + 1, count)
    inside = (np.arange(16) >= first[:, None]) & (np.arange(16) < first[:, None] + 4)
    names = np.eye(8, dtype=np.float32)[action][:, None]
    return {
        "features": 0.2 * random.standard_normal((count, 16, 8), np.float32) + inside[..., None] * names,
        "rows": np.full(count, 16),
        "words": names,
        "word_counts": np.ones(count, int),
        "moments": np.float32(np.column_stack([first, first + 4]) / 16),
    }


def test_the_loop_is_short_and_the_readme_shows_its_first_lines():
    lines = SCRIPT.read_text().splitlines()
    first = lines.index("from caem_jax import CAEM, caem_loss, pool_clips, top_moments")
    assert len(lines) <= 80 and "\n".join(lines[first : first + 12]) in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_under_a_planted_bias_the_loop_beats_itself_without_tca(tmp_path):
    script = runpy.run_path(str(SCRIPT))
    model = script["MODEL"].copy(
        hidden=16, layers=1, heads=2, feed_forward=16, head_hidden=16, embedding=8, word_classes=1
    )
    model = model.copy(dropout=0.0, branches=1)  # Under a total bias, a factual branch would outvote the other.
    early, val, late = made_up(256, 0, 1, 0), made_up(64, 0, 1, 1), made_up(64, 6, 12, 2)
    hits = {}
    for chance in (0.0, 0.5):
        variables = script["train"](
            model, early, val, tmp_path / str(chance), epochs=12, batch_size=8, probability=chance
        )
        hits[chance] = [np.mean(script["ious"](model, variables, split) > 0.5) for split in (val, late)]
    assert min(hits[0.0][0], hits[0.5][0]) > 0.7 and hits[0.5][1] > hits[0.0][1] + 0.5


def test_the_arrays_of_a_real_split(real_data):
    arrays_of = runpy.run_path(str(ROOT / "docs" / "charades_arrays.py"))["arrays_of"]
    files = ("charades_cd/charades_val.json", "charades_clip_b32_1fps.hdf5", "glove.840B.300d.charades.txt")
    arrays = arrays_of(*(real_data / name for name in files))
    assert {len(array) for array in arrays.values()} == {193}
    assert arrays["word_counts"][0] == 5 and arrays["event_ids"][0] == arrays["event_ids"][1], "3MSZA's first two"


ON_FOUR_DEVICES = """
import jax, numpy as np
from test_library import BATCH, IDS, INPUTS, KEY, MODEL, caem_loss, close, top_moments

@jax.jit
def everything(variables, batch, inputs):
    gradients = jax.grad(lambda each: caem_loss(MODEL, each, KEY, **batch, probability=1)[0])(variables)
    return gradients, top_moments(MODEL.apply(variables, *inputs))

variables = jax.jit(MODEL.init)(KEY, *INPUTS)
by_example = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
sharded = everything(variables, *jax.device_put((BATCH | IDS, INPUTS), by_example))
assert len(sharded[1].spans.sharding.device_set) == 4
jax.tree.map(close, sharded, everything(variables, BATCH | IDS, INPUTS))
"""


@pytest.mark.slow
def test_sharding_the_batch_changes_nothing():
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests" / "paper"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", ON_FOUR_DEVICES], env=environment, check=True)
