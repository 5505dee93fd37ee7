import itertools
import os
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

AWKWARD = "--workdir=my runs/$(touch x); 'a' \"b\""


def dry_run(script, *arguments):
    environment = os.environ | {"CAEM_DRY_RUN": "1", "CAEM_VENV": "/env"}
    result = subprocess.run(
        [ROOT / "launch" / script, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    return [shlex.split(line) for line in result.stdout.splitlines()]


def test_local_runs_the_demo_or_passes_arguments_on():
    assert dry_run("local.sh") == [["/env/bin/caem", "--config=demo"]]
    assert dry_run("local.sh", "train", AWKWARD) == [["/env/bin/caem", "train", AWKWARD]]


def test_ci_runs_each_test_once_and_leaves_none_out(write, tmp_path):
    tests = "def test_a(): pass\ndef test_a_later():\n  import os, pytest\n  os.getenv('EXTRA') or pytest.skip()\n"
    write("test_two.py", tests)
    passed = write("passed", "")
    command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={ROOT / '.ci'}", "-p", "once", f"--passed={passed}"]
    for extra, names in (("", ["test_a"]), ("1", ["test_a", "test_a_later"])):
        environment = os.environ | {"EXTRA": extra, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
        assert passed.read_text().split() == [f"test_two.py::{name}" for name in names]


def test_local_processes_meet_on_loopback():
    shared = ["/env/bin/caem", AWKWARD, "--coordinator=127.0.0.1:12355", "--num_processes=2"]
    assert dry_run("processes.sh", "2", AWKWARD) == [[*shared, "--process_id=0"], [*shared, "--process_id=1"]]


def test_slurm_submits_a_job_that_can_be_requeued():
    (command,) = dry_run("slurm.sh", "--nodes=2", "--", "--config=anet_cd", AWKWARD)
    assert command[0] == "sbatch" and {"--requeue", "--signal=TERM@120", "--nodes=2"} <= set(command)
    assert command[-3:] == ["/env/bin/caem", "--config=anet_cd", AWKWARD]


@pytest.mark.parametrize(
    ("status", "state", "requeued"),
    [(0, "RUNNING", False), (2, "RUNNING", False), (75, "RUNNING", True), (75, "COMPLETING", False)],
)
def test_the_slurm_job_requeues_only_after_a_clean_stop(write, tmp_path, status, state, requeued):
    mocks = {"srun": 'exec "$@"', "squeue": f"echo {state}", "scontrol": 'echo "$@"'}
    mocks["caem"] = f'printf "%s\\n" "$@"; exit {status}'
    for name, body in mocks.items():
        write(name, f"#!/bin/sh\n{body}\n").chmod(0o755)
    slurm = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_NTASKS": "4",
        "SLURM_ARRAY_TASK_ID": "3",
    }
    result = subprocess.run(
        [ROOT / "launch" / "slurm_job.sh", "caem", AWKWARD], env=slurm, capture_output=True, text=True
    )
    assert result.returncode == status
    assert result.stdout.splitlines() == [AWKWARD, "--index=3", "--distributed"] + ["requeue 7_3"] * requeued


@pytest.mark.parametrize(("asked", "installed"), [("", "[cuda]"), ("torch", "[torch,cuda]"), ("cuda13", "[cuda13]")])
def test_slurm_installs_one_version_of_cuda(write, tmp_path, asked, installed):
    write("env/bin/pip", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    write("sbatch", "#!/bin/sh\n").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CAEM_VENV": tmp_path / "env", "PYTHON": sys.executable}
    command = [ROOT / "launch" / "slurm.sh", "--", "--config=demo"]
    result = subprocess.run(command, env=variables | {"CAEM_EXTRAS": asked}, capture_output=True, text=True, check=True)
    assert result.stderr.endswith(f"{ROOT}{installed}\n")


def test_the_tpu_command_is_quoted_for_the_remote_shell():
    *_, ssh = dry_run("tpu.sh", "pod", "zone-a", AWKWARD)
    assert ssh[:6] == ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "pod"] and "--worker=all" in ssh
    assert shlex.split(ssh[-1].removeprefix("--command="))[-3:] == [
        "caem-jax/launch/local.sh",
        AWKWARD,
        "--distributed",
    ]


def test_a_tpu_host_gets_a_python_of_its_own(write, tmp_path):
    write("tar", "#!/bin/sh\n").chmod(0o755)
    write("python3", '#!/bin/sh\ncase "$*" in *find*) echo "/new/python 3";; esac\n').chmod(0o755)
    write("caem-jax/launch/local.sh", '#!/bin/sh\necho "$PYTHON"\n').chmod(0o755)
    command = dry_run("tpu.sh", "pod", "zone-a", "--config=demo")[-1][-1].removeprefix("--command=")
    paths = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", command], cwd=tmp_path, env=paths, text=True) == "/new/python 3\n"


def test_the_launchers_ask_for_huge_pages_unless_the_user_has_chosen():
    def tunables(given):
        script = f'source "{ROOT}/launch/environment.sh"; printenv GLIBC_TUNABLES'
        return subprocess.check_output(
            ["bash", "-c", script], env=os.environ | {"GLIBC_TUNABLES": given}, text=True
        ).strip()

    assert tunables("") == "glibc.malloc.hugetlb=1" and tunables("a=1") == "a=1:glibc.malloc.hugetlb=1"
    assert tunables("glibc.malloc.hugetlb=0") == "glibc.malloc.hugetlb=0"


def test_a_sigterm_to_the_launcher_reaches_every_process_and_waits_for_their_saves(write, tmp_path):
    script = "#!/bin/bash\ntrap 'sleep 0.3; echo saved; exit 75' TERM\necho working\nwhile :; do sleep 0.1; done\n"
    write("env/bin/caem", script).chmod(0o755)
    write("env/bin/pip", "#!/bin/sh\n").chmod(0o755)
    environment = os.environ | {"CAEM_VENV": str(tmp_path / "env"), "PYTHON": sys.executable}
    command = [ROOT / "launch" / "processes.sh", "2"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["working\n"] * 2
        launcher.terminate()
        assert launcher.communicate(timeout=60)[0] == "saved\n" * 2 and launcher.returncode == 75


@pytest.mark.slow
def test_the_accelerator_check_passes_on_a_cpu(caem, monkeypatch):
    from caem_jax.profiling import verification

    benchmarks = verification.run_benchmarks
    monkeypatch.setattr(verification, "run_benchmarks", lambda small: itertools.islice(benchmarks(small), 1))
    ((_, *command),) = dry_run("check_accelerator.sh", "--small")
    output = caem(*command).out
    assert output.count("| passed |") == 6 and "identical predictions" in output
    assert "| host | float32 | float32 | 1 |" in output


def test_a_failed_check_fails_the_command(caem, monkeypatch):
    from caem_jax.profiling import verification

    monkeypatch.setattr(verification, "run_checks", lambda _: [verification.Check("it adds", False, "1 + 1 is 3")])
    monkeypatch.setattr(verification, "run_benchmarks", lambda _: [])
    output = caem("verify", "--json", status=1)
    assert "1 + 1 is 3" in output.out and "These checks failed: it adds" in output.err
