"""A real SLURM cluster of two nodes, n1 and n2, on loopback.

It lives in namespaces of its own, so that its ports, mounts, user and daemons all end with their first process.
For a test elsewhere: `with running_cluster() as cluster: cluster.run("srun", "-N2", cluster.zero2hf, ...)`.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.training_runs import REPOSITORY, TIMEOUT_SECONDS, wait_until

USER, UID = "researcher", 54321
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "setpriv")
_NAMESPACES = ("--net", "--mount", "--uts", "--pid")
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=slurm
AuthInfo=socket={root}/munge/socket
StateSaveLocation={root}/state
SlurmctldPidFile={root}/state/pid
SlurmdPidFile={root}/%n.pid
SlurmdSpoolDir={root}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MinJobAge=3600
DefMemPerCPU=100
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=32 RealMemory=64000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=32 RealMemory=64000
PartitionName=all Nodes=n[1-2] Default=YES State=UP
"""
# SLURM resolves no address at all while 127.0.0.1 is the only one.
_START = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
for own in etc/*; do mount --bind "$own" "/$own"; done
mount -t tmpfs tmpfs /run
mungekey -c -k munge/key
munged --key-file="$PWD/munge/key" --socket="$PWD/munge/socket" --pid-file="$PWD/munge/pid" \
    --seed-file="$PWD/munge/seed" --log-file="$PWD/munge/log"
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch started
cat
"""


@dataclass
class Cluster:
    root: Path
    pid: int  # of a process in its namespaces

    @property
    def zero2hf(self):
        """The command, for any user."""
        return self.root / "zero2hf"

    def folder(self, name):
        """A new one that the user owns. Jobs cannot enter pytest's own."""
        (folder := self.root / "home" / name).mkdir()
        return self.hand_over(folder)

    def hand_over(self, folder):
        for path in (folder, *folder.rglob("*")):
            os.chown(path, UID, UID, follow_symlinks=False)
        return folder

    def run(self, *command, cwd=None, uid=UID, check=True, **variables):
        """As the user, with a clean environment."""
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES[:-1], f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "env", "-C", cwd or self.root]
        variables |= {"PATH": PATH, "HOME": str(self.root / "home"), "SLURM_CONF": str(self.root / "slurm.conf")}
        words = [str(word) for word in (*enter, *become, *command)]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, script, *options, cwd, uid=UID):
        """The job's id."""
        return self.run("sbatch", "--parsable", *options, f"--wrap={script}", cwd=cwd, uid=uid).stdout.strip()

    def jobs(self):
        """Every job so far, by its id."""
        fields = {"id": "%i", "name": "%j", "state": "%T", "user": "%u", "nodes": "%D", "folder": "%Z"}
        lines = self.run("squeue", "--noheader", "--states=all", f"--format={'|'.join(fields.values())}").stdout
        jobs = (dict(zip(fields, line.split("|"), strict=True)) for line in lines.splitlines())
        return {job["id"]: job for job in jobs}

    def logs(self):
        return "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in self.root.glob("*.log"))

    def wait_until(self, condition):
        return wait_until(condition, lambda: f"{self.jobs()}\n{self.logs()}")


def _opening(folders, root):
    """Commands that let anyone reach `folders`, as under /root, and nothing else that a closed folder holds."""
    closed = {}
    for folder in sorted({Path(os.path.realpath(folder)) for folder in folders}):
        if gate := next((parent for parent in reversed(folder.parents) if not parent.stat().st_mode & 0o001), None):
            closed[folder] = gate
    for number, folder in enumerate(closed):
        yield ["mount", "-o", "X-mount.mkdir", "--bind", folder, root / f"mounts/{number}"]
    for gate in set(closed.values()):
        yield ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", gate]
    for number, folder in enumerate(closed):
        yield ["mount", "-o", "X-mount.mkdir", "--bind", root / f"mounts/{number}", folder]


def _lay_out(root, config, etc):
    for name in ("munge", "state", "spool-n1", "spool-n2", "home", "etc/default"):
        (root / name).mkdir(parents=True)
    shutil.chown(root / "state", "slurm")
    os.chown(root / "home", UID, UID)
    shutil.copytree(REPOSITORY / "zero2hf", root / "python/zero2hf")
    shutil.copy(REPOSITORY / "bin/zero2hf-epilog", root)
    files = {
        "slurm.conf": _CONFIG + config + "\n",
        "zero2hf": '#!/bin/sh\nPYTHONPATH={root}/python exec {python} -m zero2hf "$@"\n',
        "etc/passwd": Path("/etc/passwd").read_text() + f"{USER}:*:{UID}:{UID}::{root}/home:/bin/sh\n",
        "etc/group": Path("/etc/group").read_text() + f"{USER}:*:{UID}:\n",
    }
    for name, text in (files | {f"etc/{name}": text for name, text in etc.items()}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text.replace("{root}", str(root)).replace("{python}", shlex.quote(sys.executable)))
    (root / "epilog.log").touch()
    shutil.chown(root / "epilog.log", "slurm")
    subprocess.run(["chmod", "-R", "u=rwx,go=rx", root], check=True)


@contextmanager
def running_cluster(config="", etc=None):
    """`config` is added to slurm.conf, and `etc` maps paths in /etc to their text. Both may name `{root}`."""
    if os.geteuid() != 0:
        pytest.skip("starting a SLURM cluster takes root")
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=PATH)]:
        pytest.skip(f"{', '.join(missing)} not installed: apt-get install slurm-wlm munge iproute2")
    if subprocess.run(["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this machine allows no new namespaces")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:  # TMPDIR may be private, or too long
        root = Path(name)
        _lay_out(root, config, etc or {})
        opening = [shlex.join(map(str, words)) for words in _opening((sys.base_prefix, sys.prefix), root)]
        command = ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc", "sh", "-ec", "\n".join([*opening, _START])]
        variables = {"PATH": PATH, "SLURM_CONF": str(root / "slurm.conf")}
        with (
            open(root / "daemons.log", "w") as log,
            # It ends with its input, so also when the tests are killed.
            subprocess.Popen(command, cwd=root, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log) as first,
        ):
            cluster = Cluster(root, first.pid)
            wait_until(lambda: (root / "started").exists() or first.poll() is not None, cluster.logs)
            assert first.poll() is None, cluster.logs()
            states = ("sinfo", "--noheader", "--Node", "--format=%t")
            wait_until(lambda: cluster.run(*states, check=False).stdout.split() == ["idle"] * 2, cluster.logs)
            yield cluster
