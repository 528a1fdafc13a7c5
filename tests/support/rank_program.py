"""What each rank runs in test_distributed.py: `rank_program.py torch|horovod FOLDER SHARDS...`"""

import json
import os
import sys
from pathlib import Path

from flamingo_data import gather_states, get_data
from tests.support.flamingo import clip_processor, make_args
from tests.support.streams import number_loader, take
from tests.support.tokenizers import make_tokenizer


def captions(shards, tokenizer):
    """Several short epochs that add up to one pass over 96 samples."""
    args = make_args(shards, samples=24, workers=1, world_size=2, data_shuffle="shards")  # Its lanes are exactly level.
    data = get_data(args, clip_processor(), tokenizer, "image_text")
    epochs = []
    for epoch in range(4):
        data.set_epoch(epoch)
        epochs.append([tokenizer.batch_decode(ids, skip_special_tokens=True) for _, (ids, _) in data.dataloader])
    return epochs


def through_distributed_checkpoint(shards, folder):
    from torch.distributed import checkpoint

    first, second = number_loader(shards), number_loader(shards)
    take(first, 7)
    checkpoint.save({"data": first}, checkpoint_id=folder / "checkpoint")
    checkpoint.load({"data": second}, checkpoint_id=folder / "checkpoint")
    return take(first, 6), take(second, 6)


def main(launcher, folder, *patterns):
    if launcher == "horovod":
        import horovod.torch as hvd

        hvd.init()
    else:
        import torch.distributed as dist

        dist.init_process_group("gloo")
    for name in ("RANK", "PMI_RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK"):
        os.environ.pop(name, None)  # So that the rank can only come from the library.
    result = {shards: captions(shards, make_tokenizer()) for shards in patterns}
    if launcher == "torch":
        result["checkpoint"] = through_distributed_checkpoint(patterns[0], Path(folder))
    results = gather_states(result)
    if results.index(result) == 0:
        Path(folder, "results.json").write_text(json.dumps(results))
    if launcher == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
