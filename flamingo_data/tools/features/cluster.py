"""Runs a function over many items on a Dask cluster. The scheduler imports this module too, so it loads no torch."""

from __future__ import annotations

import pickle
import threading
import time
import uuid
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Callable, TypeVar

from flamingo_data.common import checks
from flamingo_data.errors import FlamingoDataError, WorkerError
from flamingo_data.stores.locations import redact

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.2
_RERUN = "Finished shards are kept; run the command again to continue."

# In each worker: the latest run's function, which holds its models once it has loaded them.
_resident: dict[str, Callable[[Any], Any]] = {}
_one_at_a_time = threading.Lock()


def map_on_cluster(
    function: Callable[[T], R], items: Iterable[T], scheduler: str, wait_seconds: float
) -> Generator[R, None, None]:
    """Yield results as they finish. Dask runs an item again if its worker dies, so that must do no harm."""
    distributed = checks.import_extra("distributed", "dask", "Running on a cluster")
    where = f"the Dask scheduler at {redact(scheduler)}"
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = redact(str(error))
        raise WorkerError(f"Cannot reach {where}: {cause}. Start it, or check the address, tcp://HOST:PORT.") from None
    run = uuid.uuid4().hex
    with client:
        # As a task's result it crosses to each worker once, and unlike scattered data it survives their deaths.
        pickled = client.submit(bytes, pickle.dumps(function), key=f"settings-{run}")
        futures = [  # The scheduler would import whatever an item's class needs.
            client.submit(_call, run, pickled, pickle.dumps(item), key=f"prepare-{run}-{number}")
            for number, item in enumerate(items)
        ]
        try:
            finished = distributed.as_completed(futures, loop=client.loop)
            for _ in futures:
                _wait_for_one(finished, client, wait_seconds, where)
                yield next(finished).result()
        except distributed.KilledWorker:
            raise WorkerError(f"One shard keeps killing workers, perhaps for lack of memory. {_RERUN}") from None
        except FlamingoDataError:
            raise
        except (CancelledError, distributed.comm.CommClosedError):
            raise WorkerError(f"Lost {where}. {_RERUN}") from None
        except ImportError as error:
            raise WorkerError(f"A Dask worker failed: {error}. Install the same packages on every worker.") from None
        finally:
            with suppress(Exception):  # The cluster may be gone, and its models with it.
                client.cancel(futures)
                client.run(_release, run, on_error="ignore")


def _wait_for_one(finished: Any, client: Any, wait_seconds: float, where: str) -> None:
    """Dask itself would wait for workers for ever."""
    staffed_at = time.monotonic()
    while not finished.has_ready():
        if client.status != "running":
            raise CancelledError
        if client.nthreads():
            staffed_at = time.monotonic()
        elif time.monotonic() - staffed_at > wait_seconds:
            raise WorkerError(f"There was no worker on {where} for {wait_seconds:g} seconds. Start some. {_RERUN}")
        time.sleep(_POLL_SECONDS)


def _call(run: str, pickled: bytes, item: bytes) -> Any:
    with _one_at_a_time:  # A worker's threads share one copy of the models, and one GPU.
        if run not in _resident:
            _resident.clear()
            _resident[run] = pickle.loads(pickled)
        return _resident[run](pickle.loads(item))


def _release(run: str) -> None:
    _resident.pop(run, None)
