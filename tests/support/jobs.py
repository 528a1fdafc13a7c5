"""Real jobs of several processes on loopback. They are forked from one that has done the slow imports."""

import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 120
_QUIET = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}


@contextmanager
def launcher(module, **variables):
    """Gives `run(function, ranks, **arguments)`, which calls a function of `module` on each rank for the exit codes."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    variables = {**os.environ, **_QUIET, **loopback, "PYTHONPATH": str(ROOT), **variables}
    command, pipes = [sys.executable, "-m", __name__, module], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, start_new_session=True, **pipes) as parent:

        def run(function, ranks, **arguments):
            print(json.dumps([function, ranks, arguments], default=str), file=parent.stdin, flush=True)
            return json.loads(parent.stdout.readline())

        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def _rank(function, rank, ranks, port, arguments):
    if ranks > 1:  # As torchrun sets them.
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
        os.environ.update({name: str(value) for name, value in variables.items()})
    faulthandler.dump_traceback_later(SECONDS / ranks - 1)  # Says where a job hangs.
    function(**arguments)


def _serve(module):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, context = importlib.import_module(module), multiprocessing.get_context("fork")
    gc.freeze()
    for line in sys.stdin:
        name, ranks, arguments = json.loads(line)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        job = [
            context.Process(target=_rank, args=(getattr(module, name), rank, ranks, port, arguments))
            for rank in range(ranks)
        ]
        for process in job:
            process.start()
        for process in job:
            process.join(SECONDS / ranks)
            process.kill()
            process.join()
        print(json.dumps([process.exitcode for process in job]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
