"""Write shards from MMC4, LLaVA or OBELICS files, or from images with captions.

Example:
  flamingo-data convert pairs --input photos --output-dir shards

Run the same command again to continue after an interruption.
Run 'flamingo-data convert FORMAT --help' for a format's options.
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from flamingo_data.cli._console import add_json_option, add_number, counted, describe_written, progress_bar, show_result

if TYPE_CHECKING:
    from flamingo_data.tools.convert.conversion import Conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(title="formats", metavar="FORMAT", dest="format", required=True)

    def add_format(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        description = f"{summary}\n\nExample:\n  flamingo-data convert {name} {example} --output-dir shards"
        return formats.add_parser(name, help=summary, description=description)

    mmc4 = add_format(
        "mmc4",
        "MMC4's zips of JSON lines, with the downloaded images.",
        "--zip-files 'docs_shard_{0..23098}_v2.jsonl.zip' --image-dir images",
    )
    _add_input(mmc4, "--zip-files", "zips, as names, brace patterns, globs or a folder")
    mmc4.add_argument("--image-dir", required=True, metavar="DIR", help="holds SHARD_NUMBER/IMAGE_NAME for each image")

    pairs = add_format("pairs", "Images with caption files, or a table of paths and captions.", "--input captions.csv")
    _add_input(pairs, "--input", "a folder of images and .txt files, or CSV, TSV, JSON, JSONL or Parquet tables")
    pairs.add_argument("--image-dir", metavar="DIR", help="where a table's paths start (default: the table's folder)")
    pairs.add_argument("--image-column", metavar="NAME", help="default: file_name, image, path or the like")
    pairs.add_argument("--caption-column", metavar="NAME", help="default: caption, text or the like")

    llava = add_format(
        "llava", "LLaVA's JSON of conversations, with its images.", "--input chats.json --image-dir data"
    )
    _add_input(llava, "--input", "JSON, JSONL or Parquet files of records with 'conversations' or 'messages'")
    llava.add_argument(
        "--image-dir", metavar="DIR", help="where the records' paths start (default: the input's folder)"
    )

    obelics = add_format(
        "obelics", "OBELICS rows, with the downloaded images.", "--input 'data/*.parquet' --image-dir images"
    )
    _add_input(obelics, "--input", "Parquet, JSONL or JSON files of rows with 'images' and 'texts'")
    obelics.add_argument("--image-dir", required=True, metavar="DIR", help="holds the downloaded images")
    naming = obelics.add_mutually_exclusive_group()
    naming.add_argument(
        "--image-names",
        metavar="HOW",
        help="how a URL's file is named: sha256, md5, path, img2dataset or name (default: the first that fits)",
    )
    naming.add_argument("--image-table", metavar="FILE", help="a table with the columns url and path")

    for each, samples in ((pairs, 10_000), (llava, 2_000), (obelics, 2_000)):
        add_number(each, "--samples-per-shard", "default: %(default)s", samples)
        each.add_argument("--shuffle", action="store_true", help="mix sorted input over the shards, in a fixed order")
    for each in (mmc4, pairs, llava, obelics):
        each.add_argument("--output-dir", required=True, metavar="DIR", help="gets the shards and sizes.json")
        add_number(each, "--workers", "default: one for each core, up to 16")
        each.add_argument("--overwrite", action="store_true", help="replace shards that were made from other input")
        each.add_argument(
            "--allow-outside", action="store_true", help="follow paths and links that lead out of the image folder"
        )
        add_json_option(each)


def _add_input(parser: argparse.ArgumentParser, option: str, text: str) -> None:
    parser.add_argument(option, dest="inputs", required=True, nargs="+", action="extend", metavar="PATH", help=text)


def run(args: argparse.Namespace) -> int:
    from flamingo_data.common.processes import default_workers
    from flamingo_data.tools.convert.conversion import convert

    progress = partial(progress_bar, "Converting", unit="shards")
    outcome = convert(_conversion(args), args.output_dir, args.workers or default_workers(), args.overwrite, progress)
    show_result(args, outcome, "\n".join(_describe(outcome)))
    return 1 if outcome["damaged_inputs"] or not outcome["samples"] else 0


def _conversion(args: argparse.Namespace) -> Conversion:
    from flamingo_data.tools.convert import entries, llava, mmc4, obelics, pairs

    files = args.inputs, args.image_dir, args.allow_outside
    if args.format == "mmc4":
        return mmc4.mmc4(*files)
    sharding = entries.Sharding(args.samples_per_shard, args.shuffle)
    if args.format == "pairs":
        return pairs.pairs(*files, sharding, columns=[args.image_column, args.caption_column])
    if args.format == "llava":
        return llava.llava(*files, sharding)
    return obelics.obelics(*files, sharding, names=args.image_names, table=args.image_table)


def _describe(outcome: dict[str, Any]) -> list[str]:
    lines = describe_written(outcome, "converted", {"Images left out": outcome["skipped_images"]})
    if missing := outcome["missing_inputs"]:
        more = ", ..." if len(missing) > 20 else ""
        lines.append(f"Did not find {counted(len(missing), 'input')}: {', '.join(missing[:20])}{more}")
    return lines + [f"Not converted: {fault}" for fault in outcome["damaged_inputs"]]
