"""The defaults, the bundled config, the variants, the file's differences from that config, and then flags."""

import shutil

import pytest
from helpers import FIXTURES, ROOT, logged_losses, read_json

from caem_jax import CaemError, load_config, sweep
from caem_jax.config import loading
from caem_jax.config.departures import describe_departures
from caem_jax.config.loading import bundled_configs, read_settings
from caem_jax.config.settings import flatten
from caem_jax.storage.run_folder import RunFolder


@pytest.fixture
def edited(write):
    def copy(values, source="charades_cd", name="mine.py"):
        text = (ROOT / "configs" / f"{source}.py").read_text()
        return write(name, text.replace("\n}\n", f"\n}} | {values!r}\n"))

    return copy


def differences(old, new):
    before = flatten(load_config(old).to_dict())
    return {name: value for name, value in flatten(load_config(new).to_dict()).items() if value != before[name]}


def rows(config, overrides=None):
    return [" ".join(line.split()) for line in describe_departures(read_settings(config, overrides)).splitlines()]


@pytest.mark.parametrize("name", sorted(set(bundled_configs()) - {"demo"}))
def test_a_bundled_config_has_no_edits_and_so_yields_to_the_variants(name):
    settings = read_settings(f"{name}:small,detr")
    assert not settings.chosen_keys() and settings.name == f"{name}:detr,small"
    assert (settings.model.backbone.values["clips"], settings.train.learning_rate) == (32, 2e-3)


@pytest.mark.parametrize("variant", ["small", "robust", "release", "small,robust", "aligned,small"])
def test_edited_values_win_over_variants_and_flags_over_them(edited, variant):
    mine = {"train.learning_rate": 7e-4, "train.epochs": 3, "model.layers": 5, "caf.weight": 0.25}
    spec = f"{edited(mine)}:{variant}"
    found = differences(f"charades_cd:{variant}", spec)
    assert found.pop("name").startswith("mine:") and found == mine
    assert load_config(spec, {"train.epochs": 9}).train.epochs == 9


@pytest.mark.parametrize("backbone", ["release", "tan2d", "vslnet", "curves", "detr"])
@pytest.mark.parametrize("variant", ["", "small"])
def test_a_backbone_and_a_benchmark_in_the_file_bring_their_own_values(edited, backbone, variant):
    path = edited({"model.backbone": backbone, "data.benchmark": "anet_cd", "name": "trial"})
    assert differences(f"anet_cd:{backbone},{variant}", f"{path}:{variant}") == {"name": "trial"}


@pytest.mark.parametrize("variant", ["vslnet", "robust", "printed"])
def test_a_variant_that_cannot_go_with_the_files_backbone_is_refused(edited, variant):
    with pytest.raises(CaemError, match=r"mine\.py: .*model.backbone counts as the variant curves"):
        load_config(f"{edited({'model.backbone': 'curves'})}:{variant}")


def test_a_wrong_key_in_a_file_gets_the_message_of_the_flag(caem, edited, write):
    message = caem("--config=demo", "--config.train.lr=1", status=2).err.removeprefix("caem: ")
    assigning = (ROOT / "configs" / "demo.py").read_text().replace("train.learning_rate", "train.lr")
    for path in (edited({"train.lr": 1}), write("other.py", assigning)):
        assert caem(f"--config={path}", status=2).err == f"caem: {path}: {message}"


def test_a_run_is_named_after_its_file(edited, write, monkeypatch):
    demo = (ROOT / "configs" / "demo.py").read_text()
    assert load_config(f"{write('trial.py', demo)}:curves").name == "trial:curves"
    assert load_config(str(write("demo.py", demo))).name == "demo"
    assert load_config(str(write("demo.py", demo.replace("= 12", "= 13")))).name == "demo_edited"
    assert load_config(f"{edited({}, 'tacos', 'tacos.py')}:small").name == "tacos:small"

    in_place = edited({"model.clips": 32}, "tacos", "tacos.py")
    monkeypatch.setattr(loading, "bundled_configs", lambda: {"tacos": in_place})
    config = load_config("tacos:tan2d")
    assert (config.name, config.model.clips) == ("tacos_edited:tan2d", 32)


def test_the_arms_of_a_study_stay_apart_under_one_name(edited, tmp_path):
    folders = sweep(str(edited({"name": "trial"})), tmp_path, study="transfer", seeds=[0], dry_run=True).folders
    assert [folder.parts[-3] for folder in folders] == ["trial-tan2d"] * 3 + ["trial-vslnet"] * 3


def test_each_departure_has_its_source_and_the_files_value(edited):
    path = edited({"train.learning_rate": 7e-4, "caf.weight": 0.25})
    config = load_config(f"{path}:small", {"caf.weight": "0.6"})
    config.train.rarity = 0.5
    assert set(rows(config)) >= {
        "train.learning_rate=0.0007 0.0004 mine.py",
        "model.hidden=64 256 :small, in place of 256 in mine.py",
        "caf.weight=0.6 0.6 an override, in place of 0.25 in mine.py",
        "train.rarity=0.5 0.0 your program",
        "loss.boundary=0.4 0.0 our default",
    }


def test_only_printed_has_the_papers_objective():
    assert rows("anet_cd:printed") == ["All its values are the paper's."]
    loss = load_config("anet_cd:printed,release,small").loss
    assert loss.as_printed and (loss.score, loss.boundary, loss.word, loss.consistency) == (1, 0, 1, 1)
    usual, other = (" ".join(rows(spec)) for spec in ("anet_cd", "anet_cd:vslnet"))
    assert all(words in usual and words not in other for words in ("equations 5 to 7", "boundary loss"))
    for variant in ("robust", "detr", "aligned"):
        with pytest.raises(CaemError, match=f"printed has the paper's losses, which {variant} replaces"):
            load_config(f"anet_cd:printed,{variant}")


def test_a_run_of_the_old_order_resumes_with_what_it_stored(caem, edited, tmp_path):
    """In 0.3, this file with :small trained the stock matcher at the variant's rate, as the fixture was trained."""
    runs = FIXTURES / "release_0_3" / "runs"
    run = shutil.copytree(runs / "seeds" / "seed_0", tmp_path / "run")
    before = RunFolder(run).settings()
    sizes = {"hidden": 8, "layers": 1, "heads": 2, "feed_forward": 8, "clips": 8, "head_hidden": 8, "embedding": 4}
    data = {"annotations": runs / "moments.jsonl", "features": FIXTURES / "format_1" / "features"}
    data["word_vectors"] = FIXTURES / "format_1" / "vectors.txt"
    given = flatten({"model": sizes, "data": data, "train": {"batch_size": 4, "epochs": 3, "log_every": 1}})
    command = [f"--workdir={run}", *(f"--config.{name}={value}" for name, value in given.items())]
    mine = f"--config={edited({'model.backbone': 'curves', 'train.learning_rate': 7e-4}, 'custom')}:small"

    messages = caem(mine, *command).err
    assert "Resuming from step 5" in messages and "model.backbone=matcher, train.learning_rate=0.003" in messages
    assert "the stored run, in place of 0.0007 in mine.py" in messages
    assert RunFolder(run).settings().model == before.model and RunFolder(run).settings().name == "custom:small"
    expected = read_json(runs / "expected.json")["seeds/seed_0"]["losses"]
    assert logged_losses(run) == pytest.approx(expected, abs=1e-3)
    assert "already finished" in caem(mine, *command).err
    assert "train.learning_rate (0.003" in caem(mine, *command, "--config.train.learning_rate=7e-4", status=2).err


def test_a_run_of_todays_order_is_not_taken_for_one_of_the_old(tiny_run, edited):
    settings = read_settings(f"{edited({'train.weight_decay': 0.5}, 'custom')}:small")
    assert RunFolder(tiny_run).with_its_former_values(settings).train.weight_decay == 0.5
