"""Write one HTML page that shows a config's first batches as the model will get them.

Example:
  flamingo-data preview config.yaml --output preview.html
  flamingo-data preview data --processor HuggingFaceTB/SmolVLM-256M-Instruct
  flamingo-data preview config.yaml --state checkpoint.pt --step 20417

The page needs no other file and no network. Nothing is written to the config's state_dir.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from flamingo_data.cli._console import add_model_options, add_number, counted, progress_bar, show_result
from flamingo_data.common.files import atomic_write
from flamingo_data.descriptions import FieldUse
from flamingo_data.errors import ConfigError
from flamingo_data.stores.locations import label_of, scheme_of
from flamingo_data.tools.preview.markup import OPENING

_MOST_BATCHES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a loader's YAML or JSON file; or data, as for inspect")
    parser.add_argument("--output", default="preview.html", metavar="FILE", help="the page (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE even if it is not an earlier preview")
    add_number(parser, "--batches", "batches to take (default: 2)", 2)
    add_number(parser, "--rows", "rows shown of each (default: 12)", 12)
    parser.add_argument("--seed", type=int, metavar="N", help="in place of the config's, to see other samples")
    parser.add_argument("--state", metavar="FILE", help="start from a saved state: JSON, or a torch checkpoint")
    add_number(parser, "--step", "start with the batch after which loader.step was N")
    parser.add_argument("--rank", type=int, metavar="N", help="whose batches (default: the state's or the config's)")
    add_model_options(parser)
    parser.add_argument("--image-processor", metavar="NAME", help="a folder or a hub name, in place of the config's")


def run(args: argparse.Namespace) -> int:
    if args.batches > _MOST_BATCHES:
        raise ConfigError(f"--batches takes at most {_MOST_BATCHES:,}. To measure more data, use 'validate --deep'.")
    output = _checked_output(args.output, args.overwrite)

    from flamingo_data.tools.configs import ModelNames
    from flamingo_data.tools.loaders import PreviewStart, preview_loader
    from flamingo_data.tools.preview.page import PreviewPage

    start, model = PreviewStart(args.state, args.step, args.rank), ModelNames(args.processor, args.tokenizer)
    loader = preview_loader(args.config, args.batches, args.seed, model, args.image_processor, start)
    with loader, progress_bar("Loading", args.batches, "batches") as step:
        page = PreviewPage(loader, os.path.basename(label_of(args.config).rstrip("/")), args.rows)
        for batch in islice(loader, args.batches):
            page.add(batch)
            step(1)
            if page.is_full:
                break
    data = page.html().encode()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output) as file:
            file.write(data)
    except OSError as error:
        raise ConfigError(f"Cannot write {args.output}: {error.strerror}. Choose another --output.") from None
    result = {"output": args.output, "bytes": len(data), **page.summary()}
    show_result(args, result, _worded(result, output))
    return 0


def _checked_output(name: str, overwrite: bool) -> Path:
    if scheme_of(name) != "file":
        raise ConfigError(f"Cannot write to {label_of(name)}. Give --output a local file.")
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if name.endswith(os.sep) or (path.exists() and not path.is_file()):
        raise ConfigError(f"--output must name a file, such as preview.html, and {name!r} does not.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if file.read(len(OPENING)) not in (b"", OPENING.encode()):
                raise ConfigError(f"{name} exists and is not a preview. Choose another --output, or pass --overwrite.")
    return path


def _worded(result: Mapping[str, Any], output: Path) -> str:
    stats, batches = result["stats"], len(result["batches"])
    lines = [f"{counted(batches, 'batch', 'es')}, {counted(stats['delivered'], 'sample')}"]
    for title, counts in ("skipped", stats["skipped"]), ("failed shards", stats["shard_errors"]):
        if counts:
            lines.append(f"  {title}: {', '.join(f'{count:,} {reason}' for reason, count in sorted(counts.items()))}")
    for source, use in result["record_fields"].items():
        lines.append(f"  fields of {source}: {'; '.join(FieldUse(**use).lines())}")
    if result["cut_short"]:
        lines.append("  The page reached its size limit, so it ends early. Ask for fewer --rows.")
    return "\n".join([*lines, f"Wrote {output.as_uri()} ({result['bytes'] / 1e6:.1f} MB)"])
