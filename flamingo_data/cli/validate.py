"""Count shards and samples, list what is wrong with them, and show what a run would get.

Example:
  flamingo-data validate 'data/{00000..00999}.tar'
  flamingo-data validate data --world-size 64 --workers 4 --batch-size 32 --samples-per-epoch 1000000
  flamingo-data validate config.yaml --deep --sample 2000
  flamingo-data validate data --deep --processor HuggingFaceTB/SmolVLM-256M-Instruct

The exit status is 1 if there is a problem.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from flamingo_data.cli._console import add_model_options, add_number, progress_bar, show_result
from flamingo_data.errors import ConfigError

if TYPE_CHECKING:
    from flamingo_data.tools.validate.subjects import Subject

_PAIR = {"laion": "caption", "mmc4": "mmc4"}  # OpenFlamingo's loaders, and their tasks.
_PLAN_KEYS = ("world_size", "batch_size", "lanes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shards", nargs="*", metavar="SHARDS", help="brace patterns, globs, folders, URLs or pipes; or one config"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a loader's config, if its name does not end in .yaml or .json"
    )
    add_number(parser, "--jobs", "how much to do at once (default: the cores, up to 16; 16 for remote shards)")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--write-sizes", action="store_true", help="write the counts to sizes.json beside the shards")
    sizes.add_argument("--sizes-file", metavar="FILE", help="write the counts to this file instead")

    plan = parser.add_argument_group("planning an epoch (these take the place of a config's values)")
    add_number(plan, "--world-size", "ranks (default: 1)")
    plan.add_argument("--workers", type=int, metavar="N", help="the loader's workers on each rank (default: 1)")
    add_number(plan, "--batch-size", "on each rank")
    add_number(plan, "--samples-per-epoch", "over all ranks (default: all samples)")
    add_number(plan, "--steps", "of the whole run, to see its passes over each source")
    add_number(plan, "--lanes", "logical readers over all ranks (default: up to 4 for each rank)")

    pair = parser.add_argument_group("OpenFlamingo's two loaders, in place of SHARDS")
    for name in _PAIR:
        pair.add_argument(f"--{name}-shards", metavar="SHARDS")
        add_number(pair, f"--batch-size-{name}", "")
        add_number(pair, f"--train-num-samples-{name}", "")
    pair.add_argument("--mmc4-textsim-threshold", type=float, metavar="T", help="for --deep (default: 0.24)")

    deep = parser.add_argument_group("running the task")
    deep.add_argument("--deep", action="store_true", help="show yield, skips by reason, lengths and padding")
    add_number(deep, "--sample", "try only this many samples of each source (default: all)")
    add_model_options(deep)
    deep.add_argument(
        "--task", help="a type, or YAML such as '{type: mmc4, sim_threshold: 0.3}' (default: told from the samples)"
    )


def run(args: argparse.Namespace) -> int:
    from flamingo_data.cli._validate_text import describe
    from flamingo_data.tools.validate.validation import Validation

    if not args.deep and (given := _given(args, "sample", "processor", "tokenizer", "task")):
        raise ConfigError(f"--{next(iter(given))} only has an effect with --deep. Add --deep.")
    subjects = _subjects(args)
    plans = any(
        args.steps or each.is_config or each.samples_per_epoch or any(getattr(each.config, key) for key in _PLAN_KEYS)
        for each in subjects
    )
    # With no epoch to plan, --workers can only mean what it means to the other commands.
    jobs = args.jobs or (None if plans or args.workers is None else max(1, args.workers))
    validation = Validation(
        progress_bar,
        jobs=jobs,
        write_sizes=args.write_sizes,
        sizes_file=args.sizes_file,
        plans=plans,
        deep=args.deep,
        sample=args.sample,
        steps=args.steps,
    )
    report = validation.run(subjects)
    show_result(args, report.as_json(), describe(report))
    return 1 if report.problems else 0


def _subjects(args: argparse.Namespace) -> list[Subject]:
    from flamingo_data.tools.configs import ModelNames, names_a_config
    from flamingo_data.tools.validate.subjects import subject_of_config, subject_of_data

    keys, model = _given(args, "workers", *_PLAN_KEYS), ModelNames(args.processor, args.tokenizer)
    if args.task:
        keys["task"] = _parse_task(args.task)
    configs = list(filter(names_a_config, args.shards))
    patterns = [name for name in args.shards if name not in configs]
    configs += [args.config] if args.config else []
    pair = [subject for name in _PAIR if (subject := _one_of_the_pair(name, args, keys))]
    if len(configs) + bool(patterns) + bool(pair) != 1:
        raise ConfigError("Pass exactly one of: SHARDS, a config, or OpenFlamingo's --laion-shards and --mmc4-shards.")
    if configs:
        return [subject_of_config(configs[0], keys, args.samples_per_epoch).with_model(model)]
    if args.mmc4_textsim_threshold is not None and not args.mmc4_shards:
        raise ConfigError("--mmc4-textsim-threshold goes with --mmc4-shards. Or pass --task with a sim_threshold.")
    if pair:
        return [subject.with_model(model) for subject in pair]
    return [subject_of_data(patterns, keys, args.samples_per_epoch, model, args.deep)]


def _one_of_the_pair(name: str, args: argparse.Namespace, keys: dict[str, Any]) -> Subject | None:
    from flamingo_data.tools.validate.subjects import subject_of_shards

    options = (f"{name}_shards", f"batch_size_{name}", f"train_num_samples_{name}")
    if not _given(args, *options):
        return None
    shards, batch_size, samples = (getattr(args, option) for option in options)
    samples = samples or args.samples_per_epoch
    if not (shards or samples):
        raise ConfigError(f"Pass --{name}-shards or --train-num-samples-{name}, to give its epoch a length.")
    task: dict[str, Any] = {"type": _PAIR[name]}
    if name == "mmc4" and args.mmc4_textsim_threshold is not None:
        task["sim_threshold"] = args.mmc4_textsim_threshold
    own = {"task": task, **keys, **({"batch_size": batch_size} if batch_size else {})}
    return subject_of_shards(name.upper(), [shards] if shards else [], own, samples)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _parse_task(text: str) -> Any:
    import yaml

    from flamingo_data.config.files import parse_value

    try:
        return parse_value(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"--task {text!r} is not valid YAML. Write '{{type: mmc4, sim_threshold: 0.3}}'.") from None
