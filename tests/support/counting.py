"""A web server that notes who fetched what, and what each rank runs in test_exchange.py.

python -m tests.support.counting torch|horovod URL FOLDER
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path

from flamingo_data import gather_states
from flamingo_data.errors import FlamingoDataError
from tests.support.servers import Server, files
from tests.support.shards import write_shards
from tests.support.streams import number_loader

SHARDS, SAMPLES = 32, 30


def write_data(folder, sizes=(SAMPLES,) * SHARDS):
    """Returns the bytes written."""
    write_shards(folder, sizes, lambda n: {"txt": "good", "bin": bytes(8_000 + n % 7 * 2_000)})
    return sum(path.stat().st_size for path in Path(folder).glob("*.tar"))


class Meter(Server):
    """Counts the bytes that it serves by the URL's query, which a shard's identity leaves out."""

    def __init__(self, folder):
        self.served, respond = [], files(folder)

        def metered(request):
            answer = respond(request)
            self.served.append((request.target.partition("?")[2], len(answer[2])))
            return answer

        super().__init__(metered)

    def bytes(self):
        totals = Counter()
        for query, size in self.served:
            totals[query] += size
        return totals


def one_pass(shards, **keys):
    return number_loader(shards, **{"epoch_mode": "pass", "batches_per_epoch": None, **keys})


def epoch_of(loader):
    return [[number for (number, _), filler in zip(batch, loader.filler) if not filler] for batch in loader]


def main(launcher, url, folder):
    if launcher == "horovod":
        import horovod.torch as library

        library.init()
        rank = library.rank()
    else:
        import torch.distributed as library

        library.init_process_group("gloo")
        rank = library.get_rank()

    def shards(job, name="a"):
        return f"{url}/{name}/{{000..{SHARDS - 1:03d}}}.tar?{job}{rank}"

    def on_new_machines(name):
        os.environ["FLAMINGO_DATA_COUNTS"] = f"{folder}/{name}{rank}"
        gather_states(None)

    on_new_machines("first")
    found = {job: len(one_pass(shards(job))) for job in ("counted", "kept")}
    found["epoch"] = epoch_of(one_pass(shards("read")))

    on_new_machines("alone")
    loader = one_pass(shards("alone"))
    if rank == 0:
        found["alone"] = len(loader), loader.state_dict()["epoch"]
    gather_states(None)
    found["after_alone"] = epoch_of(loader)

    on_new_machines("fault")
    found["after_a_fault"] = epoch_of(one_pass(shards("fault")))
    if launcher == "torch":
        loader = number_loader(shards("blip"))
        next(iter(loader))
        found["plan"] = loader.state_dict()["plan"]

    mode = {"epoch_mode": "pass", "batches_per_epoch": None} if launcher == "horovod" else {}
    try:
        next(iter(number_loader(shards("other", "ab"[rank]), **mode)))
    except FlamingoDataError as error:
        found["refusal"] = str(error)
    found = gather_states(found)
    if rank == 0:
        Path(folder, "found.json").write_text(json.dumps(found))
    if launcher == "torch":
        library.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
