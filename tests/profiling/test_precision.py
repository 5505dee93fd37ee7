import jax
import numpy as np
import pytest
from helpers import read_json

from caem_jax import devices
from caem_jax.config.loading import read_settings
from caem_jax.encoders.loading import load_frame_encoder
from caem_jax.profiling import recorded
from caem_jax.profiling.recorded import write_checkpoint
from caem_jax.profiling.topologies import traced_step


def test_a_run_records_what_precision_ran(caem, tiny_run, tmp_path):
    expected = {"dtype": "float32", "setting": "default", "products": "float32"}
    assert read_json(tiny_run / "metrics.json")["precision"] == expected
    assert read_json(tiny_run / "checkpoints/12/record/metadata")["precision"] == expected
    caem("export", f"--model={tiny_run}", "--step=8", f"--output={tmp_path}")
    assert read_json(tmp_path / "model.json")["origin"]["precision"] == expected


@pytest.mark.parametrize(("bits", "name"), [(7, "bfloat16"), (10, "TF32"), (15, "15 fraction bits"), (23, "float32")])
def test_the_probe_names_the_format_that_a_product_rounds_to(monkeypatch, bits, name):
    monkeypatch.setattr(jax.numpy, "matmul", lambda a, b: jax.lax.reduce_precision(a, 8, bits) @ b)
    assert devices.measure_matmul_format("float32", "default") == name


def test_bfloat16_values_have_bfloat16_products():
    assert devices.measure_matmul_format("bfloat16", "highest") == "bfloat16"


@pytest.mark.parametrize("variant", ["", "release", "tan2d"])
def test_the_chosen_precision_reaches_every_product(variant):
    config = read_settings(f"demo:{variant}", {"model.precision": "highest"})
    inputs = {"feature_width": 8, "words": 4, "rows": 8, "word_classes": 10}
    lines = traced_step(config, inputs, platform="tpu").lower(lowering_platforms=("tpu",)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    assert len(products) > 20 and all("HIGHEST" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("kind", recorded.ENCODERS)
def test_each_encoder_gives_its_recorded_outputs(kind):
    assert recorded.output_error(kind) < 2e-5


@pytest.mark.parametrize(("dtype", "is_exact"), [("float32", True), ("bfloat16", False)])
def test_float32_frames_ask_a_gpu_for_exact_products(dtype, is_exact, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "siglip")
    tower, programs = load_frame_encoder(str(tmp_path), dtype=dtype), []
    apply, frames = tower._apply, np.zeros((1, 8, 8, 3), np.uint8)
    tower.encode(frames)

    def lowering(frames):
        programs.append(jax.jit(apply).trace(frames).lower(lowering_platforms=("cuda",)).as_text())
        return apply(frames)

    monkeypatch.setattr(tower, "_apply", lowering)
    tower.encode(frames)
    assert {"HIGHEST" in line for line in programs[0].splitlines() if "dot_general" in line} == {is_exact}


@pytest.mark.parametrize("network", recorded.NETWORKS)
def test_the_recorded_outputs_hold(network):
    assert recorded.output_error(network) < 2e-5 and recorded.pooling_error(network) < 1e-5


@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: x * np.nan])
def test_a_wrong_output_is_seen(monkeypatch, spoil):
    values = read_json(recorded.__file__.replace(".py", ".json"))["matcher"]
    monkeypatch.setattr(recorded, "outputs", lambda *_: values | {"scores": spoil(np.array(values["scores"]))})
    assert not recorded.output_error("matcher") <= 1e-4
