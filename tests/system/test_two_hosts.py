"""Two network namespaces train one model, and one is killed on the way. Needs Linux and root."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

HOSTS = {f"shoestring-{os.getpid()}-{n}": f"10.213.0.{n + 1}" for n in range(2)}
TRAIN = (
    "-m shoestring train sample --budget 120steps --out run --json --set precision=fp32 "
    "--set data.vocab_size=512 --set checkpoint.every=20steps --set parallel.timeout=20"
)


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def connect(stack: ExitStack) -> None:
    for host in HOSTS:
        ip(f"netns add {host}")
        stack.callback(ip, f"netns delete {host}")
    ip("link add wire netns {} type veth peer name wire netns {}".format(*HOSTS))
    for host, address in HOSTS.items():
        ip(f"-n {host} address add {address}/24 dev wire")
        ip(f"-n {host} link set wire up")
        ip(f"-n {host} link set lo up")


def start(number: int, stack: ExitStack) -> subprocess.Popen:
    (host, address), first = [*HOSTS.items()][number], next(iter(HOSTS.values()))
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-id run "
        f"--rdzv-backend c10d --rdzv-endpoint {first}:29400 --local-addr {address} "
        f"--rdzv-conf is_host={int(number == 0)},keep_alive_interval=1"
    )
    # Each host has a cache of its own: only the run folder is shared.
    own = {
        "GLOO_SOCKET_IFNAME": "wire",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # see docs/hardware.md
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(Path(host).absolute()),
    }
    command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split(), *TRAIN.split()]
    process = subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL)
    stack.callback(kill, process)
    return process


def kill(launcher: subprocess.Popen) -> None:
    if launcher.poll() is None:
        for process in (own := psutil.Process(launcher.pid), *own.children(recursive=True)):
            process.kill()
    launcher.wait()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs network namespaces")
def test_a_host_that_is_killed_rejoins():
    with ExitStack() as stack:
        connect(stack)
        first, second = start(0, stack), start(1, stack)
        while not any(Path("run/checkpoints").glob("step-*40")):
            assert first.poll() is None
            time.sleep(0.05)
        kill(second)
        statuses = [start(1, stack).wait(300), first.wait(300)]
        summary = json.loads(Path("run/summary.json").read_bytes())
        alone = [sys.executable, *TRAIN.replace("--out run", "--out alone").split()]
        expected = json.loads(subprocess.run(alone, stdout=subprocess.PIPE, check=True).stdout)
    assert statuses == [0, 0]
    assert summary["resumed_from_step"]
    assert summary["valid"]["loss"] == pytest.approx(expected["valid"]["loss"], abs=0.01)
