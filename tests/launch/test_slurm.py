"""launch/slurm.sh on a real Slurm. The last test runs caem itself, and the others a shell script in its place."""

import sys

import pytest
import slurm_cluster
from helpers import ROOT, TINY, flags, own_data, read_json, read_lines
from slurm_cluster import wait_for

from caem_jax import devices

pytestmark = pytest.mark.slow

# It runs until SIGTERM, takes a second to save, and ends at once when it is run again.
STAND_IN = """#!/bin/bash
echo "restart ${SLURM_RESTART_COUNT:-0}: $*"
[[ -n $SLURM_RESTART_COUNT ]] && exit 0
trap 'trap "" TERM; sleep 1; echo saved; exit 75' TERM
echo working
while :; do sleep 0.2; done
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if reason := slurm_cluster.why_not():
        pytest.skip(reason)
    with slurm_cluster.running(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, write, tmp_path):
    """Submits a job whose `caem` is the given script, and returns its id."""

    def submit_job(script, *options, arguments=("train",)):
        write("env/bin/caem", script).chmod(0o755)
        write("env/bin/pip", "#!/bin/sh\n").chmod(0o755)
        command = [ROOT / "launch" / "slurm.sh", "--parsable", f"--output={tmp_path}/%a.out", *options, "--"]
        return slurm.run(*command, *arguments, CAEM_VENV=str(tmp_path / "env"), PYTHON=sys.executable)

    yield submit_job
    slurm.run("scancel", "--name=caem")
    wait_for(lambda: not slurm.run("squeue", "--noheader"))


@pytest.fixture
def output(tmp_path):
    return lambda name="*": "".join(path.read_text() for path in tmp_path.glob(f"{name}.out"))


def preempt(slurm):
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


def test_only_the_array_task_that_stopped_is_requeued(slurm, submit, output):
    array = submit(STAND_IN, "--array=0-1")
    wait_for(lambda: output().count("working") == 2)
    assert slurm.job(f"{array}_1")["JobId"] == array
    slurm.run("scancel", "--signal=TERM", f"{array}_1")
    slurm.start_again(f"{array}_1")
    slurm.wait_for_state(f"{array}_1", "COMPLETED")
    assert "saved" in output("1") and "restart 1: train --index=1\n" in output("1")
    assert output("0") == "restart 0: train --index=0\nworking\n" and slurm.job(f"{array}_0")["JobState"] == "RUNNING"


@pytest.mark.parametrize("cause", ["preemption", "preemption with grace", "--full", "--batch"])
def test_the_tasks_save_and_the_job_is_requeued(slurm, submit, output, cause):
    job = submit(STAND_IN, "--ntasks=2", f"--partition={'graceful' if 'grace' in cause else 'plain'}")
    wait_for(lambda: output().count("working") == 2)
    if cause.startswith("--"):
        slurm.run("scancel", cause, "--signal=TERM", job)
    else:
        preempt(slurm)
    assert slurm.wait_for_state(job, "PENDING", "FAILED")["Restarts"] == "1"
    assert output().count("saved") == 2


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, submit, output):
    job = submit(STAND_IN)
    wait_for(lambda: "working" in output())
    slurm.run("scancel", job)
    assert slurm.wait_for_state(job, "CANCELLED", "PENDING")["Restarts"] == "0" and "saved" in output()


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--nodes=1 --ntasks=2 --gpus-per-task=1", ["0", "1"]),
        ("--nodes=1 --ntasks=2 --gpus-per-task=2", ["01", "23"]),
        ("--nodes=1 --ntasks-per-node=4 --gpus-per-node=4", ["0", "1", "2", "3"]),
        ("--nodes=1 --ntasks-per-node=2 --gpus-per-node=4", ["01", "23"]),
        ("--nodes=2 --ntasks-per-node=1 --gpus-per-node=4", ["0123", "0123"]),
        ("--nodes=2", ["", ""]),
    ],
)
def test_the_tasks_join_one_run_and_share_out_the_gpus(slurm, submit, tmp_path, options, gpus):
    script = f'#!/bin/sh\nARGUMENTS="$*" env | grep -E "^(SLURM|CUDA|ARGUMENTS)" > {tmp_path}/$SLURM_PROCID.env\n'
    slurm.wait_for_state(submit(script, *options.split()), "COMPLETED")
    taken = []
    for path in sorted(tmp_path.glob("*.env")):
        task = dict(line.split("=", 1) for line in path.read_text().splitlines())
        assert task["ARGUMENTS"] == "train --distributed"
        visible = task.get("CUDA_VISIBLE_DEVICES", "").split(",")
        taken.append("".join(visible[index] for index in devices.slurm_task_gpus(task) or ()))
    assert taken == gpus


def test_a_run_on_two_nodes_is_preempted_and_resumes(slurm, submit, output, tmp_path):
    run = tmp_path / "run"
    settings = TINY | own_data(tmp_path / "own", videos=250) | {"train.epochs": 1, "caf.enabled": False}
    script = f'#!/bin/sh\nexec "{sys.executable}" -m caem_jax.main "$@"\n'
    arguments = ["--config=custom:small", *flags(settings), f"--workdir={run}"]
    job = submit(script, "--nodes=2", "--partition=graceful", arguments=arguments)
    wait_for((run / "log.jsonl").exists, 600)
    preempt(slurm)
    slurm.start_again(job)
    (saved,) = (path.name for path in (run / "checkpoints").iterdir())
    assert slurm.wait_for_state(job, "COMPLETED", "FAILED", seconds=600)["JobState"] == "COMPLETED", output()
    assert output().count(f"Stopped and saved at step {saved} ") == 2 and f"Resuming from step {saved} " in output()
    assert "2 processes" in read_json(run / "metrics.json")["devices"]
    steps = [row["step"] for row in read_lines(run / "log.jsonl") if row["split"] == "train"]
    assert steps == [*range(1, len(steps) + 1)] and f"step {saved} of {len(steps)}" in output()
