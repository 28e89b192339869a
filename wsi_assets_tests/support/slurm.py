"""A real Slurm of one node, on loopback, with its own configuration and key."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from wsi_assets_tests.support.processes import free_port, wait_for

# The node claims more than it may have. Its GPU is only something to be counted.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=200000 Gres=gpu:2
PartitionName=work Nodes=node Default=YES MaxTime=INFINITE State=UP
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@contextmanager
def one_node():
    daemons = {
        name: shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in ("munged", "slurmctld", "slurmd")
    }
    if not (all(daemons.values()) and shutil.which("sbatch")):
        pytest.skip("Slurm is absent. Install Debian's slurmctld, slurmd and slurm-client.")
    if os.geteuid():
        pytest.skip("Slurm's node daemon needs root.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="slurm-")))  # A socket's path must be short.
        folder.chmod(0o755)
        log = stack.enter_context((folder / "daemons.log").open("w"))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        ports = {"controller_port": free_port(), "node_port": free_port()}
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, host=host, **ports))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

        def start(name, *options):
            process = subprocess.Popen([daemons[name], *options], stdout=log, stderr=log, cwd=folder)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        def is_ready():
            assert all(process.poll() is None for process in started), (folder / "daemons.log").read_text()
            return subprocess.run(["sinfo", "--noheader", "--format=%t"], capture_output=True).stdout == b"idle\n"

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        started = [start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)]
        wait_for((folder / "munge.socket").exists, seconds=20)
        started += start("slurmctld", "-D"), start("slurmd", "-D", "-N", "node")
        wait_for(is_ready, seconds=60)
        yield
        slurm("scancel", "--partition=work")
        wait_for(lambda: not slurm("squeue", "--noheader"))
        wait_for(lambda: not workers_under(folder), seconds=30)


def workers_under(folder):
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "distributed.cli.dask_worker" in (process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("SLURM_CONF") == str(folder / "slurm.conf")
    ]
