"""The `flamingo-data` command.

Each module here whose name does not start with `_` is a command. Its docstring is its help: a summary line, then
an example. It defines `add_arguments(parser)` and `run(args) -> int`, and imports anything heavy inside `run`.
Every command gets `--json`. Options are declared with hyphens, and users may type underscores instead.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import flamingo_data
from flamingo_data.cli._console import Parser, add_json_option, printable
from flamingo_data.errors import FlamingoDataError

_USER_MISTAKE = 2
_EXAMPLE = """Example:
  flamingo-data inspect data --processor HuggingFaceTB/SmolVLM-256M-Instruct --output data.yaml
  flamingo-data preview data.yaml

Run 'flamingo-data COMMAND --help' for a command's options."""


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if the data has a problem, and 2 if the command could not do its work."""
    try:
        status = _run([_with_hyphens(word) for word in (sys.argv[1:] if argv is None else argv)])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        with suppress(OSError, ValueError):  # Python flushes again at exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (FlamingoDataError, OSError) as error:
        print(printable(f"flamingo-data: error: {error}"), file=sys.stderr)
        return _USER_MISTAKE
    return status


def _run(words: list[str]) -> int:
    parser = _parser(words[0] if words else "")
    try:
        args = parser.parse_args(words or ["--help"])
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(args.run_command(args))


def _parser(first_word: str) -> Parser:
    parser = Parser(
        prog="flamingo-data", description="Write, check and look at shards for multimodal training.", epilog=_EXAMPLE
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {flamingo_data.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    for name in [first_word] if first_word in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        command.set_defaults(run_command=module.run, json=False)
        module.add_arguments(command)
        add_json_option(command)
    return parser


def _with_hyphens(word: str) -> str:
    option, equals, value = word.partition("=")
    return option.replace("_", "-") + equals + value if word.startswith("--") else word
