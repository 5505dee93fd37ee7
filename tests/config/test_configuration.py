import pytest
from helpers import ROOT

from caem_jax.commands.arguments import Flag
from caem_jax.config.loading import load_config
from caem_jax.encoders.pretrained import DEFAULT_ENCODER, DEFAULT_SPEECH_ENCODER
from caem_jax.errors import CaemError, import_extra
from caem_jax.main import commands
from caem_jax.search import DEFAULT_TRANSCRIBER


@pytest.mark.parametrize(
    "name", ["charades_cd", "anet_cd", "charades_cg", "anet_cg", "charades_sta", "anet_captions", "custom"]
)
def test_configs_hold_the_papers_values(name):
    config = load_config(str(ROOT / "configs" / f"{name}.py"))
    assert (config.model.hidden, config.tca.probability, config.caf.weight, config.loss.temperature) == (
        256,
        0.5,
        0.6,
        0.1,
    )
    assert (config.train.learning_rate, config.train.batch_size, config.data.benchmark) == (4e-4, 64, name)


def test_variants_combine_in_any_order():
    assert load_config("anet_cd:small,vslnet") == load_config("anet_cd:vslnet,small")
    assert load_config("anet_cd:small").data.center and not load_config("anet_cd:small,release").data.center
    assert load_config("anet_cd:release").model.position_period == 116


def test_robust_is_a_variant_that_leaves_the_papers_values_alone():
    robust, paper = load_config("charades_cd:robust"), load_config("charades_cd")
    assert (robust.model.positions, robust.train.select, robust.model.clips) == ("none", "balanced_recall", 32)
    assert (paper.model.positions, paper.model.query_gate, paper.train.select) == ("absolute", False, "mIoU")
    assert load_config("demo:robust").name == "demo:robust" and load_config("demo:robust").model.clips == 16


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--config=demo --config.train.epoch=3", "Did you mean train.epochs"),
        ("--config=demo --config.train.epochs=many", "whole number"),
        ("--config=demo --config.tca.probability 1.5", "from 0 to 1"),
        ("--config=demo --config.model.heads=7", "must divide"),
        ("--config=demo --config.model.precision=bfloat16", "a value of model.dtype"),
        ("--config=demo:tiny", "no variant 'tiny'"),
        ("--config=demo:tan2d,vslnet", "each choose a backbone"),
        ("--config=demo:robust,tan2d", "which tan2d replaces"),
        ("--config=nowhere.py", "no config"),
        ("--config=custom", "data.features"),
        ("--config=demo --epochs=3", "caem train --help"),
        ("train", "needs --config"),
        ("trian", "no command"),
        ("predict --model=x --query=y --features=z --duration=-1", "above 0"),
        ("evaluate --model=nowhere", "no model in"),
    ],
)
def test_mistakes_get_one_message(caem, argv, message):
    output = caem(*argv.split(), status=2)
    assert message in output.err and output.err.count("\n") == 1 and not output.out


def test_a_misspelt_key_in_a_config_file_is_named(write):
    path = write(
        "mine.py",
        "import caem_jax\ndef get_config():\n  c = caem_jax.load_config('demo')\n  c.model.hiden = 3\n  return c",
    )
    with pytest.raises(CaemError, match=r"(?s)mine.py, line 4.*hiden") as raised:
        load_config(str(path))
    assert "feed_forward" not in str(raised.value)


@pytest.mark.parametrize("command", commands())
def test_help_lists_only_the_commands_flags(caem, command):
    text = caem(command, "--help").out
    assert (
        f"caem {command}" in text and ("--predictions" in text) == (command == "score") and "--logtostderr" not in text
    )


def test_a_flag_has_the_type_the_default_and_the_help_of_its_argument():
    flags = {flag.name: flag for flag in commands()["search"].flags}
    assert flags["top_k"] == Flag("top_k", "How many moments to give at most.", int, 10)
    assert "whatever --top_k and --per_video are" in flags["all"].help
    assert [flags[name].kind for name in ("fps", "skip_still", "include", "after")] == [float, bool, list, str]
    assert [name for name, flag in flags.items() if flag.is_required] == ["videos"]
    models = {"encoder": DEFAULT_ENCODER, "speech_encoder": DEFAULT_SPEECH_ENCODER, "transcriber": DEFAULT_TRANSCRIBER}
    assert all(model in flags[name].help for name, model in models.items())


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(CaemError, match=r'pip install "\.\[video\]"'):
        import_extra("no_such_module", "video", "Reading video")
