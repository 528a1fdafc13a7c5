"""Encode clips and captions once, and write shards of latents and text embeddings.

Example:
  flamingo-data prepare prepare.yaml
  torchrun --nproc-per-node 8 -m flamingo_data prepare prepare.yaml
  flamingo-data prepare prepare.yaml --scheduler tcp://HOST:8786

All three write the same shards. Run the same command again to continue after an interruption.
"""

from __future__ import annotations

import argparse
from functools import partial

from flamingo_data.cli._console import add_number, counted, describe_written, progress_bar, show_result
from flamingo_data.errors import ConfigError

_CLUSTER_WORKERS = 64  # A cluster may grow while it runs, so the work is split for a large one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file with source, output_dir and the encoders")
    parser.add_argument("--output-dir", metavar="DIR", help="default: the config's output_dir")
    parser.add_argument("--overwrite", action="store_true", help="replace shards made from other input or settings")
    where = parser.add_mutually_exclusive_group()
    add_number(where, "--workers", "processes, each with its own models (default: 1)", 1)
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    add_number(
        parser, "--wait-seconds", "give up when the cluster has had no worker for this long (default: %(default)s)", 600
    )


def run(args: argparse.Namespace) -> int:
    from flamingo_data.common.processes import map_in_processes
    from flamingo_data.runtime.ranks import find_rank
    from flamingo_data.tools.features.cluster import map_on_cluster
    from flamingo_data.tools.features.config import PrepareConfig, make_extraction
    from flamingo_data.tools.features.preparation import Executor, prepare

    rank, world_size = (0, 1) if args.scheduler else find_rank()
    config = PrepareConfig.read(args.config)
    extraction = make_extraction(config)
    if not (folder := args.output_dir or config.output_dir):
        raise ConfigError(f"{args.config} names no output_dir. Add one, or pass --output-dir.")
    executor = Executor(partial(map_in_processes, workers=args.workers), args.workers, rank, world_size)
    if args.scheduler:
        runner = partial(map_on_cluster, scheduler=args.scheduler, wait_seconds=args.wait_seconds)
        executor = Executor(runner, _CLUSTER_WORKERS, rank, world_size)
    bar = partial(progress_bar, "Encoding", unit="jobs")
    outcome = prepare(extraction, folder, executor, overwrite=args.overwrite, progress=bar)
    losses = {"Captions that were cut": outcome["cut_captions"], "Input shards with an error": outcome["bad_inputs"]}
    lines = describe_written(outcome, "encoded", losses)
    written, unfinished = outcome["written"], outcome["unfinished"]
    if world_size > 1:
        # The rank that finishes last reports on the whole folder.
        share = f"Rank {rank} of {world_size} made {counted(written, 'shard')}."
        lines = [f"{share} Other ranks have {unfinished:,} to go."] if unfinished else [share, *lines]
    show_result(args, outcome, "\n".join(lines))
    # torchrun stops all ranks as soon as one fails, so a problem with the data is left to the last.
    return 1 if written and not unfinished and (outcome["bad_inputs"] or not outcome["samples"]) else 0
