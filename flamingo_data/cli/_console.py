"""What all commands share: parsing, progress bars, and output for people or for programs."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Callable, NoReturn

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


class Parser(argparse.ArgumentParser):
    """Keeps the layout of examples, and follows a mistake with one line instead of the whole usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"formatter_class": argparse.RawDescriptionHelpFormatter, **options})

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nRun '{self.prog} --help' for the options and an example.\n")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    # With no default of its own, a subcommand cannot undo a --json that came before it.
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")


def add_model_options(group: argparse._ActionsContainer) -> None:
    either = group.add_mutually_exclusive_group()
    either.add_argument("--processor", metavar="NAME", help="a Hugging Face vision-language model's folder or hub name")
    text = "for other models. It gets the tokens that a config adds to its own, or else OpenFlamingo's"
    either.add_argument("--tokenizer", metavar="NAME", help=text)


def add_number(group: argparse._ActionsContainer, option: str, text: str, default: int | None = None) -> None:
    group.add_argument(option, type=_positive_int, default=default, metavar="N", help=text)


def _positive_int(text: str) -> int:
    digits = text.replace("_", "")
    if not digits.isdecimal() or int(digits) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(digits)


@contextmanager
def progress_bar(description: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of steps just done. The bar shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=f" {unit}", leave=False, dynamic_ncols=True) as bar:
        yield bar.update


def show_result(args: argparse.Namespace, result: Mapping[str, Any], text: str) -> None:
    """Print `result` under `--json`, and otherwise `text`."""
    print(json.dumps(result, indent=2) if args.json else printable(text))


def describe_written(outcome: Mapping[str, Any], verb: str, other_losses: Mapping[str, Mapping[str, int]]) -> list[str]:
    """What `convert` or `prepare` did. `other_losses` holds counts by reason, under their titles."""
    if outcome["samples"]:
        totals = f"{counted(outcome['samples'], 'sample')} in {counted(outcome['shards'], 'shard')}"
        lines = [f"{outcome['output_dir']}: {totals}, {outcome['bytes'] / 1e6:,.1f} MB."]
    else:
        lines = [f"No sample could be {verb}."]
    if outcome["kept"]:
        lines.append(f"Kept {counted(outcome['kept'], 'shard')} from an earlier run.")
    for title, counts in {"Samples left out": outcome["skipped"], **other_losses}.items():
        lines += [f"{title}:"] if counts else []
        lines += [f"  {count:>9,}  {why}, first {outcome['examples'][why]}" for why, count in counts.items()]
    return lines


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def printable(text: str) -> str:
    """Names come from data files, so they must neither steer the terminal nor fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
