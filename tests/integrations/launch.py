"""Runs a module as two gloo processes on loopback."""

import os
import subprocess
import sys


def run_on_two_ranks(module, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
    command = [*torchrun, *loopback, "-m", module, *arguments]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launch:
        try:
            errors = launch.communicate(timeout=600)[1]
        finally:
            launch.terminate()  # Unlike a kill, this lets torchrun stop its workers.
    assert launch.returncode == 0, errors
