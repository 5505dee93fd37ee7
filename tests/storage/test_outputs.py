"""The one rule for outputs, for every command that writes, and what a kill or a SIGTERM leaves behind."""

import os
import pkgutil
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import FIXTURES, TINY, contents, flags, own_data, read_json, text_flags, untrained_model
from PIL import Image

from caem_jax import files
from caem_jax.commands.arguments import OVERWRITE
from caem_jax.main import commands
from caem_jax.storage.model_folder import read_saved_model, save_model

MODEL = FIXTURES / "format_1" / "model"
# Every text flag either names an output, with the way to use it, or is known not to. A new flag fails until it is here.
WRITERS = {
    "train --workdir": ("train {train} --workdir={out}", "log.jsonl predictions/mine.csv model/notes.txt config.json"),
    "train --seeds": ("train {train} --seeds=0 --workdir={out}", "seeds.json seed_0/log.jsonl"),
    "evaluate --output": ("evaluate {model} --output={out}", "metrics.json predictions/test.jsonl"),
    "export --output": ("export {model} --output={out}", "model.json weights.safetensors"),
    **{
        f"export --format={kind}": (f"export {{model}} --format={kind} --output={{out}}", "")
        for kind in ("npz", "stablehlo", "analysis", "torch")
    },
    "import --output": ("import --checkpoint=w.pkl --config=charades_cd:release --output={out}", "model.json"),
    "report --output": (f"report {MODEL.parent / 'run'} --output={{out}}", "index.html tables/mine.tex"),
    "sweep --workdir": (
        "sweep {train} --study=lambda --seeds=0 --workdir={out}",
        "custom-small/full/seed_0/log.jsonl reports/custom-small-lambda/index.html",
    ),
}
# These need videos, or never replace anything, so their own commands' tests hold them to the rule.
TESTED_ELSEWHERE = {
    *("extract --output", "search --clips", "search --output", "predict --plot"),
    *("index --index", "extract --index", "search --index", "serve --index", "serve --labels"),
}
NOT_OUTPUTS = {
    *("against", "columns", "fields", "host", "prediction_fields", "prediction_unit", "row", "splits", "train", "unit"),
    *("absent", "ious", "ranks", "after", "before", "exclude", "image", "include", "speech_encoder", "transcriber"),
    *("language", "subtitle_encoding"),
    "annotations",
    "baseline",
    "checkpoint",
    "config",
    "coordinator",
    "durations",
    "encoder",
    "encoding",
    "features",
    "grid",
    "model",
    "predictions",
    "queries",
    "query",
    "seeds",
    "split",
    "topology",
    "video",
    "video_id",
    "videos",
}


@pytest.fixture
def data(tmp_path):
    shutil.copytree(FIXTURES / "format_1", folder := tmp_path / "data", ignore=shutil.ignore_patterns("run"))
    names = {"data.annotations": "moments.csv", "data.features": "features", "data.word_vectors": "vectors.txt"}
    return {key: folder / name for key, name in names.items()}


def argv(template, data, out):
    fillings = {
        "{train}": ["--config=custom:small", *flags(TINY | data)],
        "{model}": [f"--model={data['data.features'].parent / 'model'}", *flags(data)],
    }
    return [part for word in template.split() for part in fillings.get(word) or [word.format(out=out, data=out.parent)]]


def test_every_flag_that_could_name_an_output_is_under_the_rule():
    unlisted = text_flags() - set(WRITERS) - TESTED_ELSEWHERE
    assert {name for name in unlisted if name.split("--")[1] not in NOT_OUTPUTS} == set()
    assert all(OVERWRITE in commands()[name.split()[0]].flags for name in WRITERS)


@pytest.mark.parametrize(
    ("name", "entry"), [(n, e) for n, (_, entries) in WRITERS.items() for e in entries.split() or [""]]
)
def test_a_strangers_file_is_never_replaced_unasked(caem, data, write, tmp_path, name, entry):
    write(f"out/{entry}", '{"mine": 1}\n')
    before = contents(tmp_path)
    message = caem(*argv(WRITERS[name][0], data, tmp_path / "out"), status=2).err
    assert "--overwrite" in message and str(tmp_path / "out") in message and contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["npz", "analysis"])
@pytest.mark.parametrize("way", ["itself", "link", "hard link", "linked folder", "stored"])
def test_an_input_is_never_an_output(caem, tmp_path, kind, way):
    data = own_data(tmp_path / "own", width=32)
    features, output = data["data.features"], tmp_path / "other.h5"
    save_model(untrained_model("", data if way == "stored" else {}), tmp_path / "model")
    features.chmod(0o444)
    if way == "linked folder":
        (tmp_path / "elsewhere").symlink_to(features.parent)
        output = tmp_path / "elsewhere" / features.name
    elif "link" in way:
        (output.hardlink_to if way == "hard link" else output.symlink_to)(features)
    else:
        output = features
    before = contents(tmp_path)
    command = ["export", f"--model={tmp_path / 'model'}", f"--format={kind}", f"--output={output}", "--overwrite"]
    assert "an input of this command" in caem(*command, *flags({} if way == "stored" else data), status=2).err
    assert contents(tmp_path) == before


def test_a_plot_does_not_replace_an_input_through_a_link(caem, data, tmp_path):
    (tmp_path / "plot.png").symlink_to(features := data["data.features"] / "v0.npy")
    command = ["predict", f"--model={MODEL}", f"--features={features}", "--duration=9", "--query=a person"]
    assert "an input of this command" in caem(*command, f"--plot={tmp_path / 'plot.png'}", status=2).err


@pytest.mark.parametrize("kind", ["png", "pdf", "svg"])
def test_a_plot_replaces_only_a_plot_that_nobody_has_changed(caem, data, write, kind):
    plot = write(f"paper.{kind}", "mine")
    features = f"--features={data['data.features'] / 'v0.npy'}"
    command = ["predict", f"--model={MODEL}", features, "--duration=9", "--query=a person", f"--plot={plot}"]
    assert "--overwrite" in caem(*command, status=2).err and plot.read_text() == "mine"
    caem(*command, "--overwrite")
    caem(*command)
    if kind == "png":
        Image.open(plot).verify()
    drawn = plot.read_bytes()
    for changed in (drawn[:200] + b"an edit" + drawn[200:], drawn + b"a page of notes" * 9):
        plot.write_bytes(changed)
        assert "--overwrite" in caem(*command, status=2).err and plot.read_bytes() == changed


def test_a_file_in_a_folder_of_features_is_an_input(caem, data):
    command = argv("export {model} --format=npz --overwrite --output={out}", data, data["data.features"] / "v0.npy")
    assert "an input of this command" in caem(*command, status=2).err


@pytest.mark.parametrize(
    "template",
    [
        "export --model={out} --step=2 --output={out}/model",
        "export {model} --output={out}/model",
        "export {model} --format=npz --output={out}/metrics.json",
        "import --checkpoint=w.pkl --config=charades_cd:release --output={out}/model",
        "evaluate {model} --output={out}",
    ],
)
def test_a_run_stays_whole(caem, data, tmp_path, template):
    before = contents(run := shutil.copytree(FIXTURES / "format_1" / "run", tmp_path / "run"))
    assert "belongs to the run" in caem(*argv(template, data, run), "--overwrite", status=2).err
    assert contents(run) == before


@pytest.mark.parametrize("kind", ["model", "npz", "stablehlo", "analysis"])
def test_our_own_export_is_replaced_and_a_links_target_is_written(caem, data, tmp_path, kind):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    command = argv(f"export {{model}} --format={kind} --output={{out}}", data, link)
    caem(*command)
    first = contents(tmp_path)
    caem(*command, "--config.caf.weight=2")
    assert link.is_symlink() and contents(tmp_path) != first and contents(tmp_path).keys() == first.keys()


def test_the_released_versions_model_is_recognised_and_overwrite_keeps_other_files(caem, data, write, tmp_path):
    caem(*argv("export {model} --output={out}", data, shutil.copytree(MODEL, tmp_path / "old")))
    assert read_json(tmp_path / "old/model.json")["format_version"] == 2
    write("out/model.json", "{}"), write("out/thesis.tex", "mine")
    caem(*argv("export {model} --overwrite --output={out}", data, tmp_path / "out"))
    assert read_saved_model(tmp_path / "out").words and (tmp_path / "out/thesis.tex").read_text() == "mine"


def test_a_folder_is_not_given_a_files_name(caem, data, tmp_path):
    assert "names a file" in caem(*argv("export {model} --output={out}", data, tmp_path / "x.zip"), status=2).err
    assert not (tmp_path / "x.zip").exists()


def test_a_second_evaluation_leaves_nothing_of_the_first(caem, data, write, tmp_path):
    command = argv("evaluate {model} --output={out}", data, tmp_path / "out")
    caem(*command, "--split=val")
    write("out/predictions/theirs.jsonl", "mine")
    caem(*command, "--split=test")
    assert set(contents(tmp_path / "out")) == {"metrics.json", "predictions/test.jsonl", "predictions/theirs.jsonl"}


def test_overwrite_clears_a_workdir_and_a_kills_leftovers_go(caem, write, tmp_path, monkeypatch):
    monkeypatch.setattr("caem_jax.commands.training._show_off_the_demo", lambda *_: None)
    for name in ("log.jsonl", "metrics.json", "model/x", "notes.txt", ".metrics.json.0123abcd.partial"):
        write(name, "mine")
    caem("--config=demo", *flags(TINY), f"--workdir={tmp_path}", "--overwrite")
    assert (
        read_saved_model(tmp_path).scores
        and not list(tmp_path.rglob("*.partial"))
        and (tmp_path / "notes.txt").exists()
    )


@pytest.mark.parametrize(
    "during",
    [
        "caem_jax.data.corpus.scan_features",
        "caem_jax.training.run.validation_scores",
        "caem_jax.training.records.evaluate_splits",
    ],
    ids=["preparing", "the last step", "scoring"],
)
def test_a_sigterm_ends_a_sweep_with_status_75(caem, tmp_path, monkeypatch, during):
    work, calls = pkgutil.resolve_name(during), []

    def signalled(*given, **options):
        calls.append(1)
        if len(calls) == (TINY["train.epochs"] if "validation" in during else 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return work(*given, **options)

    monkeypatch.setattr(during, signalled)
    command = ["sweep", "--config=demo", *flags(TINY), "--study=lambda", "--seeds=0", f"--workdir={tmp_path}"]
    assert "same command" in caem(*command, status=75).err
    assert not list(tmp_path.rglob("metrics.json")) and len(list(tmp_path.glob("*/*/seed_0"))) <= 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_library_call_writes_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    files.write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"


def test_the_next_write_removes_what_a_killed_writer_left(tmp_path):
    program = (
        "import os, sys; from caem_jax import files\nwith files.atomic_file(sys.argv[1]) as p: p.touch(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "a"]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    with files.atomic_file(tmp_path / "b") as alive:
        alive.touch()
        files.write_text(tmp_path / "c", "")
    assert set(contents(tmp_path)) == {"b", "c"}
