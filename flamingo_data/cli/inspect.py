"""Look through a folder, a bucket or a hub repository, say what data it holds, and write a config for it.

Example:
  flamingo-data inspect data --processor HuggingFaceTB/SmolVLM-256M-Instruct --output data.yaml
  flamingo-data inspect hf://datasets/HuggingFaceM4/the_cauldron

It reads only a few samples of each data set. The exit status is 1 if it finds none that a config can use.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from flamingo_data.cli._console import add_model_options, counted, progress_bar, show_result
from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError
from flamingo_data.stores.locations import label_of, scheme_of

if TYPE_CHECKING:
    from flamingo_data.tools.inspect.config import DraftConfig
    from flamingo_data.tools.inspect.findings import DataSet, Unplaced

_MOST_UNPLACED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder, here or in a store; or a file or a pattern of shards")
    add_model_options(parser)
    parser.add_argument("--output", metavar="FILE", help="write the config here, in place of printing it")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    from flamingo_data.tools.inspect.config import DraftConfig
    from flamingo_data.tools.inspect.inspection import inspect_path

    output = _checked_output(args.output, args.overwrite) if args.output else None
    with progress_bar("Looking", None, "groups of files") as advance:
        inspection = inspect_path(args.path, on_group=advance)
    config = DraftConfig(inspection, args.processor, args.tokenizer)
    if output and config.used:
        _write(output, config.text())
    result = {
        "data_sets": [{**asdict(each), "fields": each.fields._asdict()} for each in config.data_sets],
        "unplaced": list(map(asdict, inspection.unplaced)),
        "config": config.keys() if config.used else None,
        "output": args.output if config.used else None,
    }
    sections = [*map(_data_set, config.data_sets), _unplaced(inspection.unplaced), _outcome(config, args)]
    show_result(args, result, "\n\n".join(filter(None, map("\n".join, sections))))
    return 0 if config.used else 1


def _checked_output(name: str, overwrite: bool) -> Path:
    if scheme_of(name) != "file" or name.endswith("/") or (path := Path(name).expanduser().resolve()).is_dir():
        raise ConfigError(f"--output must name a local file, such as data.yaml, and {label_of(name)!r} does not.")
    if path.exists() and not (overwrite and path.is_file()):
        raise ConfigError(f"{name} exists. Choose another --output, or pass --overwrite.")
    return path


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None


def _data_set(found: DataSet) -> Iterator[str]:
    from flamingo_data.tools.inspect.config import cautions

    yield f"{found.name}: task {found.task}, {found.size}"
    if list(found.splits) != ["train"]:
        yield "  splits: " + ", ".join(f"{name} ({counted(files, 'file')})" for name, files in found.splits.items())
    for kind, (fewest, most) in found.media.items():
        yield f"  {kind}s: {f'{fewest} to ' * (fewest < most)}{most} in a sample, {found.media_place}"
    yield from (f"  {line}" for line in found.fields.lines())
    if found.skipped:
        reasons = ", ".join(f"{count} {reason}" for reason, count in found.skipped.items())
        yield f"  skipped, of the {counted(found.looked_at, 'sample')} read: {reasons}"
    yield from (f"  | {line}" for line in found.example)
    yield from (f"  {caution}" for caution in cautions(found))


def _unplaced(unplaced: list[Unplaced]) -> Iterator[str]:
    yield from ["Not placed:"] * bool(unplaced)
    for each in unplaced[:_MOST_UNPLACED]:
        yield f"  {each.first}" + f" ({counted(each.files, 'file')})" * (each.files > 1)
        yield f"    {each.why}"
    if len(unplaced) > _MOST_UNPLACED:
        yield f"  and {len(unplaced) - _MOST_UNPLACED:,} more, which --json lists"


def _outcome(config: DraftConfig, args: argparse.Namespace) -> Iterator[str]:
    if not config.used:
        yield f"Found no data set that a config can use in {label_of(args.path)}."
        return
    if not args.output:
        yield from [config.text(), "To save this config, add --output data.yaml."]
        return
    yield f"Wrote {args.output}, with {counted(len(config.used), 'source')}."
    if config.needs_a_model:
        yield "It names no model yet. Add a line with that of yours, from the Hugging Face hub or a folder, such as"
        yield "  processor: HuggingFaceTB/SmolVLM-256M-Instruct"
    yield f"Next, see what the model will get:\n  flamingo-data preview {shlex.quote(args.output)}"
