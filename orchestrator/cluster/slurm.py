"""A launch as a Slurm job: asking for the allocation, joining its nodes to Ray, and asking for the next one."""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import InputError, JobError

ADDRESS = "slurm"
"""As `run --address`: the nodes of the allocation that it runs in."""
WARNING_SECONDS = 180
JOIN_SECONDS = 600


def _call(*command: str) -> str:
    try:
        ended = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError(f"there is no {command[0]} on this machine; run this on a login node of Slurm.") from None
    if ended.returncode:
        raise InputError(f"Slurm refuses: {' '.join(ended.stderr.split())}")
    return ended.stdout


def submit(arguments: Sequence[str], minutes: int, log: Path, options: Sequence[str]) -> str:
    """Queue `orchestrator` with these arguments, and return the job's id."""
    command = shlex.join([sys.executable, "-m", "orchestrator", *arguments, f"--address={ADDRESS}"])
    # The warning goes to the driver alone, since Ray has to live on while the trainings save.
    own = [f"--time={minutes}", f"--signal=B:USR1@{min(WARNING_SECONDS, 20 * minutes)}", "--requeue"]
    own += ["--ntasks-per-node=1", "--open-mode=append", f"--output={str(log).replace('%', '%%')}/%j.log"]
    # Compute nodes often have no internet, and would wait for it before they turn to the cache.
    wrapped = f"HF_HUB_OFFLINE=1 exec {command}"
    return _call("sbatch", "--parsable", *own, *options, f"--wrap={wrapped}").strip().partition(";")[0]


def requeue() -> None:
    _call("scontrol", "requeue", os.environ["SLURM_JOB_ID"])


def other_nodes() -> list[str]:
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError(f"--address {ADDRESS} is for a batch job; use `orchestrator slurm`, or leave it out.")
    if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) == 1:
        return []
    names = _call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return [name for name in names if name != os.environ["SLURMD_NODENAME"]]


def address_towards(node: str) -> str:
    """This machine's address on the network that it shares with a node."""
    fields = dict(each.partition("=")[::2] for each in _call("scontrol", "--oneliner", "show", "node", node).split())
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((fields["NodeAddr"], 9))  # This only looks the route up.
        return str(probe.getsockname()[0])


@contextmanager
def joining(nodes: Sequence[str], cpus: int, gpus: int | None, memory: int | None, folder: Path) -> Iterator[None]:
    """Have these nodes join this process's Ray instance, whose temporary folder they get too."""
    import ray

    each = ["srun", "--overlap", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    each += [f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', cpus)}", f"--chdir={folder.parent}", "--quiet"]
    start = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--log-style=record"]
    start += [f"--address={ray.get_runtime_context().gcs_address}", f"--object-store-memory={256 << 20}"]
    # Other jobs may have a Ray on the same nodes.
    start += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    limits = {"num-cpus": cpus, "num-gpus": gpus, "memory": memory}
    start += [f"--{name}={amount}" for name, amount in limits.items() if amount is not None]
    with (log := folder / "srun.log").open("wb") as output:
        step = subprocess.Popen([*each, "--no-kill", *start], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    deadline = time.monotonic() + JOIN_SECONDS
    while sum(node["Alive"] for node in ray.nodes()) <= len(nodes):
        if step.poll() is not None or time.monotonic() > deadline:
            raise JobError(f"the allocation's other nodes did not join: {log.read_text(errors='replace')[-600:]}")
        time.sleep(0.5)
    try:
        yield
    finally:
        step.terminate()
        with suppress(subprocess.TimeoutExpired):
            subprocess.run([*each, "--immediate=5", "rm", "-rf", str(folder)], capture_output=True, timeout=10)
