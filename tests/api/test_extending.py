"""The examples of docs/extending.md, run as the page gives them, and the mistakes that an extender makes."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import TINY, example_blocks, flags, logged_losses, own_data, random_rows, read_json, read_lines

import caem_jax
from caem_jax.config import parts
from caem_jax.main import main
from caem_jax.storage.model_folder import read_saved_model

SOURCE = "\n\n".join(example_blocks("extending.md", "python"))
COMMANDS = [
    shlex.split(line)[1:]
    for block in example_blocks("extending.md", "bash")
    for line in block.replace("\\\n", "").splitlines()
]
TRAIN, EVALUATE, SWEEP, KITCHEN, FIRST, TUNED = COMMANDS
SMALL = flags(TINY)


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_run):
    """A user's folder, with the page's file and its first run. `tiny_run` comes first, so that it keeps its report."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "my_idea.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(
            "caem_jax.commands.training._show_off_the_demo", lambda *_: None
        )  # The report is tested elsewhere.
        assert main([*TRAIN, *SMALL]) == 0
        yield folder


@pytest.fixture
def mine(home):
    return parts.run_file(home / "my_idea.py")


def test_the_run_records_and_logs_the_users_parts(home):
    config, row = read_json(home / "runs/mine/config.json"), read_lines(home / "runs/mine/log.jsonl")[0]
    assert config["model"]["backbone"] == f"{home / 'my_idea.py'}:ConvNet"
    assert config["options"] == {
        "ConvNet": {"width": 5, "choice_weight": 1},
        "SameLength": {"weight": 0.5, "power": 2},
        "Crop": {"most": 0.8},
    }
    assert row["loss"] == pytest.approx(row["choice"] + 0.5 * row["same_length"] + 0.01 * row["consistency"])
    assert (
        row["same_length"] > 0 and read_saved_model(home / "runs/mine").weights["encoders/Conv_0/kernel"].shape[1] == 5
    )


def test_it_evaluates_answers_and_exports(caem, home, mine, tmp_path):
    scores = json.loads(caem(*EVALUATE, "--json").out)["splits"]["test_ood"]
    assert scores == pytest.approx(read_json(home / "runs/mine/metrics.json")["splits"]["test_ood"])
    grounder = caem_jax.Grounder.load("runs/mine", overrides={"model.backbone": mine.ConvNet})
    assert 0 <= grounder.ground(random_rows(20), "the door", 20)[0].start < 20
    caem("export", *EVALUATE[1:], "--format=stablehlo", "--step=8", f"--output={tmp_path / 'f'}")
    assert jax.export.deserialize(bytearray((tmp_path / "f").read_bytes())).out_avals[1].shape[1] == 36


def test_a_model_folder_never_imports_code(home, tmp_path):
    (trap := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    folder = shutil.copytree(home / "runs/mine/model", tmp_path / "model")
    text = (folder / "model.json").read_text()
    (folder / "model.json").write_text(text.replace(str(home / "my_idea.py"), str(trap)))
    with pytest.raises(caem_jax.CaemError, match=r"needs the class ConvNet.* model.backbone=FILE.py:ConvNet"):
        caem_jax.Grounder.load(folder)
    assert caem_jax.Grounder.load(folder, overrides={"model.backbone": "my_idea.py:ConvNet"})
    assert not (tmp_path / "ran").exists()


def test_it_resumes_from_a_moved_file_and_an_edit_changes_the_next_run(caem, home, tmp_path, monkeypatch):
    run = shutil.copytree(home / "runs/mine", tmp_path / "runs/mine")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_idea.py").write_text(SOURCE + "# A comment changes nothing.\n")
    (run / "metrics.json").unlink()
    shutil.rmtree(run / "checkpoints/12")
    assert "other code" not in caem(*TRAIN, *SMALL).err
    assert logged_losses(run) == logged_losses(home / "runs/mine")

    (tmp_path / "my_idea.py").write_text(SOURCE.replace("self.most * draws[:, 0]", "self.most * draws[:, 1]"))
    assert "the code of your own classes" in caem(*TRAIN, *SMALL, status=2).err
    assert "the file of ConvNet has changed" in caem("export", *EVALUATE[1:], "--output=exported").err
    caem(*TRAIN, *SMALL, "--workdir=edited")
    assert logged_losses(tmp_path / "edited") != logged_losses(run)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_it_trains_seeds_together_on_the_host_and_sweeps_its_own_option(caem, home):
    caem(*TRAIN, *SMALL, "--workdir=runs/two", "--seeds=1,0", "--config.data.placement=host")
    np.testing.assert_allclose(logged_losses(home / "runs/two/seed_0"), logged_losses(home / "runs/mine"), atol=1e-3)
    assert "options.Crop.most=0.4" in caem(*SWEEP, *SMALL, "--config.options.ConvNet.width=5").out
    narrow, usual = (home / "runs/crops/my_idea" / name / "seed_0" for name in ("options.crop.most=0.4", "full"))
    assert logged_losses(narrow) != logged_losses(usual) == logged_losses(home / "runs/mine")


def test_a_benchmark_and_a_text_encoder(caem, home, mine):
    header, *rows = own_data(home / "kitchen")["data.annotations"].read_text().splitlines(keepends=True)
    (home / "kitchen/labels").mkdir()
    for name, own in {"train": rows[:12], "day": rows[12:16], "night": rows[16:]}.items():
        (home / f"kitchen/labels/{name}.csv").write_text(header + "".join(own))
    caem(*KITCHEN, *SMALL, "--config.options.Kitchen.tolerance=10", "--config.model.backbone=my_idea.py:ConvNet")
    metrics = read_json(home / "runs/kitchen/metrics.json")
    assert list(metrics["splits"]) == ["val", "day", "night"] and list(metrics["discount_ratio"]) == ["night"]
    assert metrics["splits"]["night"]["starts on time"] == 100
    grounder = caem_jax.Grounder.load("runs/kitchen")  # This process has named the classes.
    stored = read_lines(home / "runs/kitchen/predictions/day.jsonl")[0]
    answer = grounder.ground(random_rows(20, 6, 6), stored["query"], 10)
    np.testing.assert_allclose(answer, stored["pred_relevant_windows"][:5], atol=1e-5)
    assert grounder.ground(random_rows(20, 6, 6), "words never seen", 10) != answer


def test_the_example_keeps_the_contract(mine):
    mine.test_my_backbone()


@pytest.mark.slow
def test_a_backbone_with_a_shortcut_for_cpus_keeps_the_contract():
    caem_jax.check_backbone("release", {"data.center": False, "model.layers": 1})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "text.vectors * is_word[..., None]).sum(axis=1) / text.length[:, None]",
            "text.vectors).mean(axis=1)",
            "padding",
        ),
        ("jax.nn.softmax(outputs.logits))", "outputs.logits - 1)", "from 0 to 1"),
        ("jax.nn.softmax(iou / 0.1)", "jnp.log(iou)", "not finite"),
    ],
)
@pytest.mark.slow
def test_the_contract_sees_wrong_arithmetic(write, old, new, message):
    with pytest.raises(caem_jax.CaemError, match=f"ConvNet breaks its contract.*{message}"):
        caem_jax.check_backbone(f"{write('wrong.py', SOURCE.replace(old, new))}:ConvNet", {"model.clips": 8})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    def propose(", "    def proposed(", "ConvNet lacks propose"),
        ("@dataclasses.dataclass(frozen=True, kw_only=True)\nclass ConvNet", "class ConvNet", "Put @dataclasses"),
        ("class ConvNet(caem_jax.Backbone)", "class Net(caem_jax.Backbone)", "has no ConvNet. Did you mean Net?"),
        ("class Crop(caem_jax.Augmentation)", "class Crop", "subclass of caem_jax.Augmentation"),
        ("width: int = caem", "size: int = caem", "no config key 'options.ConvNet.width'"),
        ("least=1)", "least=7)", "options.ConvNet.width must be 7 or more"),
        ("Encoder(self, name=name)", "Encoder(self)", "made with name=name"),
        ("    event: jax.Array", "    happening: jax.Array", "whose `event` is [batch, embedding]"),
        ('{"choice": optax', '{"pick": optax', "`pick_weight: float = 1.0`"),
        ("Proposals(spans,", "Proposals(spans[:, 1:],", "not (5, 35, 2)"),
        ("jnp.mean(jnp.abs(length[0] - length[1]) ** self.power)", "length[0]", "SameLength breaks its contract"),
        ("share=1", "share=0.9", "Crop must give shares that add up to 1"),
        ("moved, stretch", "moved + 1, stretch", "a moment inside the edited video"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_part_gets_one_message_before_training(caem, write, tmp_path, monkeypatch, old, new, message):
    assert old in SOURCE
    monkeypatch.chdir(write("my_idea.py", SOURCE.replace(old, new)).parent)
    (error,) = (line for line in caem(*TRAIN, *SMALL, status=2).err.splitlines() if not line.startswith("Warning"))
    assert message in error and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.py:Net", "there is no file"),
        ("absent.module:Net", "finds no module absent.module"),
        ("my_idea.py", "Write my_idea.py:CLASS"),
        ("my_idea.ConvNet", "or an import path"),
    ],
)
def test_a_wrong_import_path(caem, path, message):
    assert message in caem("--config=demo", f"--config.model.backbone={path}", status=2).err


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("import optax", "import absent_library", ModuleNotFoundError),
        ("size = self.size\n", "size = open('absent')\n", FileNotFoundError),
    ],
)
def test_an_error_in_the_users_code_keeps_its_traceback(write, monkeypatch, old, new, kind):
    monkeypatch.chdir(write("my_idea.py", SOURCE.replace(old, new)).parent)
    with pytest.raises(kind) as raised:
        main([*TRAIN, *SMALL])
    assert raised.traceback[-1].path.name == "my_idea.py"


def test_help_lists_the_options(caem, home):
    assert re.search(r"options.Crop.most=0.8\n +The largest share", caem("train", "--config=my_idea.py", "--help").out)


def test_a_key_of_another_backbone_gives_a_warning_and_never_a_refusal():
    with pytest.warns(UserWarning, match="tan2d does not use model.heads, model.query_gate"):
        caem_jax.load_config("demo:tan2d", {"model.query_gate": True, "model.heads": 7, "model.kernel": 3})


def test_fine_tuning_takes_and_freezes_weights(caem, home, tiny_run):
    shutil.copytree(tiny_run, home / "runs/first")
    assert "already finished" in caem(*FIRST, *SMALL).err
    data = own_data(home / "other", width=32) | {"data.word_vectors": ""}  # other words, and so other classes
    message = caem(
        *TUNED,
        *SMALL,
        *flags(data),
        "--config.data.benchmark=custom",
        f"--config.data.word_vectors={demo_vectors(tiny_run)}",
    ).err
    assert "for the new vocabulary: head/word_classifier/output/bias, head/word_classifier/output/kernel" in message
    first, tuned = read_saved_model(tiny_run), read_saved_model(home / "runs/tuned")
    for name in tuned.origin["init_from"]["taken"]:
        change = np.abs(tuned.weights[name] - first.weights[name]).max()
        assert change == 0 if re.search("/(video_input|layers)/", name) else change < 1e-3, name
    assert np.abs(tuned.weights["encoders/map/kernel"] - first.weights["encoders/map/kernel"]).max() > 0
    assert tuned.training_videos() > first.training_videos()


def demo_vectors(run):

    return read_saved_model(run).settings.text.word_vectors_path()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.hidden": 32}, "Match it with --config.model.hidden=16"),
        ({"model.backbone": "vslnet"}, "--config.model.backbone=matcher"),
        ({"train.freeze": "encoder"}, "names 'encoder', which no weight is. Choose among encoders/cls"),
        ({"train.freeze": "encoders,head"}, "nothing would learn"),
        ({"train.init_from": "nowhere"}, "no model in"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_training(caem, tiny_run, tmp_path, changes, message):
    settings = flags(TINY | {"train.init_from": tiny_run} | changes)
    assert message in caem("--config=demo", *settings, f"--workdir={tmp_path / 'run'}", status=2).err
    assert not (tmp_path / "run").exists()


def test_the_package_imports_nothing_heavy_until_a_name_is_used():
    program = "import sys, caem_jax; caem_jax.CaemError; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
