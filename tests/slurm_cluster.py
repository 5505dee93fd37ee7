"""A real Slurm of two nodes on this machine. Each has four GPUs that are only links to /dev/null."""

import contextlib
import os
import shutil
import subprocess
import time

# The cluster has a network of its own with only loopback in it, so it needs no authentication and no free ports.
# Its processes are in a namespace too, and all end with the first one.
NAMESPACES = ["--net", "--uts", "--pid", "--mount"]
START = """
hostname node1 && ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount --bind hosts /etc/hosts
slurmctld -D &
slurmd -D -N node1 &
slurmd -D -N node2 &
wait
"""
CONFIG = """
ClusterName=test
SlurmctldHost=node1(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.1 Port=6818 CPUs=4 Gres=gpu:4
NodeName=node2 NodeAddr=127.0.0.2 Port=6819 CPUs=4 Gres=gpu:4
PartitionName=plain Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def why_not():
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "ip", "unshare") if not shutil.which(name)]:
        return f"{missing[0]} is not installed"
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        return "only root can make the namespaces for a private Slurm"
    return None


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


class Cluster:
    def __init__(self, folder, holder, environment):
        self.folder, self._environment = folder, environment
        inside = f"/proc/{holder.pid}/ns"
        self._enter = ["nsenter", f"--net={inside}/net", f"--uts={inside}/uts"]

    def run(self, *command, check=True, **variables):
        result = subprocess.run(
            [*self._enter, *map(str, command)],
            env=self._environment | variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def job(self, name):
        """The fields of `scontrol show job`."""
        words = self.run("scontrol", "--oneliner", "show", "job", name).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for_state(self, name, *states, seconds=120):
        return wait_for(lambda: (job := self.job(name))["JobState"] in states and job, seconds)

    def start_again(self, name):
        """Waits for the job to be requeued, and lifts the two minutes for which Slurm then holds it."""
        wait_for(lambda: (job := self.job(name))["JobState"] == "PENDING" and job["Restarts"] != "0")
        time.sleep(1)  # A node refuses a job in the second in which it ended there.
        self.run("scontrol", "update", f"JobId={name}", "StartTime=now")


@contextlib.contextmanager
def running(folder):
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "hosts").write_text("127.0.0.1 node1 localhost\n127.0.0.2 node2\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    for index in range(4):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    # Inside a job of a real cluster, its variables must not reach this one.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
    environment["SLURM_CONF"] = str(folder / "slurm.conf")
    command = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "sh", "-ec", START]
    with (folder / "daemons.log").open("w") as log:
        holder = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for((folder / "slurmctld.pid").exists, 30)
        cluster = Cluster(folder, holder, environment)
        wait_for(lambda: cluster.run("sinfo", "-h", "-p", "plain", "-o", "%D %t", check=False) == "2 idle", 30)
        yield cluster
    finally:
        holder.kill()
        holder.wait()
