#!/usr/bin/env python
"""Measures flamingo_data beside other loaders, on any shards. docs/performance.md gives the method.

Examples:
  python scripts/benchmark.py --laion laion256 laion384 --mmc4 mmc4 --peers .ci/work/peers
  python scripts/benchmark.py trainer cores resume --laion 'laion/{00000..00003}.tar'
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.setting import DataSet, Setting

# Each is a module with `measure(setting)`, which returns the rows of a table.
_WITH_THEIR_OWN_DATA = {"video", "planning", "order", "traffic", "costly", "pages", "archives"}
_CHATS = ["images", "videos"]
_INDEXED = ["tars", "zips", "list"]
_MODULES = sorted(Path(__file__).with_name("benchmarks").glob("*.py"))
PARTS = [module.stem for module in _MODULES if "\ndef measure(" in module.read_text(encoding="utf-8")]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, throughput")
    parser.add_argument("--laion", nargs="+", default=[], metavar="SHARDS", help="sets of caption shards")
    parser.add_argument("--mmc4", nargs="+", default=[], metavar="SHARDS", help="sets of MMC4 shards")
    parser.add_argument(
        "--large", action="store_true", help="add a set of 1,000 to 3,000 px mosaics of the last --laion"
    )
    parser.add_argument("--peers", default=os.environ.get("FLAMINGO_PEERS", ""), help="what .ci/install-peers filled")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="loaders to compare")
    parser.add_argument("--chats", nargs="+", choices=_CHATS, default=_CHATS, help="kinds for the part chats")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each loader, in turn with the others")
    parser.add_argument("--seconds", type=float, default=6, help="length of each run")
    parser.add_argument("--soak-seconds", type=float, default=600)
    parser.add_argument("--members", type=int, default=10_000_000, help="that the part archives indexes")
    parser.add_argument("--indexed", nargs="*", choices=_INDEXED, default=_INDEXED, help="what that part indexes")
    parser.add_argument("--scratch", type=Path, help="folder that keeps generated data between calls")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the throughput, as SVG or PNG")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if not (args.laion or args.mmc4) and (not args.parts or set(args.parts) - _WITH_THEIR_OWN_DATA):
        parser.error("give --laion or --mmc4 shards; 'flamingo-data demo --output demo' writes some")
    if (args.large or "chats" in args.parts) and not args.laion:
        parser.error("--large and the part chats need --laion, whose images they are made of")
    return args


def show(rows: list[dict[str, object]]) -> None:
    """Print a Markdown table."""

    def cell(value: object) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = args.scratch or Path(temporary)
        sets = [DataSet.of("image_text", one) for one in args.laion] + [DataSet.of("mmc4", one) for one in args.mmc4]
        if args.large:
            from benchmarks.mosaics import write_mosaics

            sets.insert(len(args.laion), write_mosaics(sets[len(args.laion) - 1], scratch / "large"))
        names = ("tokenizer", "workers", "rounds", "seconds", "soak_seconds", "chats", "members", "indexed")
        options = {name: getattr(args, name) for name in names}
        setting = Setting(sets, args.only, Path(args.peers).absolute(), scratch.absolute(), **options)
        results = {}
        for part in args.parts or ["throughput"]:
            print(f"\n{part}", flush=True)
            results[part] = importlib.import_module(f"benchmarks.{part}").measure(setting)
            show(results[part])
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.chart and "throughput" in results:
        from benchmarks.chart import draw

        draw(results["throughput"], args.chart)


if __name__ == "__main__":
    main()
