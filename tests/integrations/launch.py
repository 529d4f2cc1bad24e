"""Runs a module as two gloo processes on loopback, which share the cost of its imports."""

import os
import runpy
import signal
import socket
import subprocess
import sys
from importlib import import_module

import torch.multiprocessing


def run_on_two_ranks(module, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, **address, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
    command = [sys.executable, "-m", __name__, module, *arguments]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as launch:
        try:
            errors = launch.communicate(timeout=600)[1]
        finally:
            if launch.poll() is None:
                os.killpg(launch.pid, signal.SIGTERM)  # The launcher and its two workers.
    assert launch.returncode == 0, errors


def _worker(rank, module):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    name = sys.argv.pop(1)
    import_module(name)
    import_module("torch._dynamo")  # The first optimiser would import it, on each rank.
    del sys.modules[name]
    torch.multiprocessing.start_processes(_worker, (name,), nprocs=2, start_method="fork")
