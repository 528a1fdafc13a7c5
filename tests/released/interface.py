"""The public names and the command line, as plain data."""

import argparse
import dataclasses
import inspect
import json
from unittest import mock

import flamingo_data
from flamingo_data import errors
from flamingo_data.cli import main

_SPECIAL = ("__call__", "__iter__", "__len__", "__getitem__", "__contains__", "__enter__", "__exit__")


def names():
    found = {name: _described(getattr(flamingo_data, name)) for name in flamingo_data.__all__}
    classes = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
    return {**found, **{f"errors.{name}": _described(value) for name, value in classes.items()}}


def _described(value):
    if not isinstance(value, type):
        return {"parameters": _parameters(value)}
    public = {*flamingo_data.__all__, *vars(errors)}
    bases = [base.__name__ for base in value.__mro__[1:] if base.__name__ in public or not _is_ours(base)]
    own = {name for base in value.__mro__ if _is_ours(base) for name in vars(base)}
    members = {}
    for name in sorted(name for name in own if not name.startswith("_") or name in _SPECIAL):
        member = getattr(value, name)
        members[name] = {"parameters": _parameters(member)} if callable(member) else {"value": _plain(member)}
    return {
        "parameters": _parameters(value.__init__) if inspect.isfunction(value.__init__) else [],
        "bases": [base for base in bases if base not in ("object", "Generic")],
        "members": members,
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "fields": [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else [],
    }


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "flamingo_data"


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": _plain(each.default)})
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def _plain(value):
    return json.loads(json.dumps(value, default=lambda _: "an object"))


def commands(*words):
    """Each command's arguments, from the parser that answers its `--help`."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        assert main([*words, "--help"]) == 0
    parser = print_help.call_args.args[0]
    found = {" ".join(["flamingo-data", *words]): arguments(parser)}
    for action in parser._actions:
        for word in action.choices if action.nargs == argparse.PARSER else ():
            found.update(commands(*words, word))
    return found


def data_args():
    return arguments(flamingo_data.add_data_args(argparse.ArgumentParser()))


def arguments(parser):
    found = {}
    for action in parser._actions:
        if action.nargs != argparse.PARSER:
            default = False if action.default == argparse.SUPPRESS else _plain(action.default)
            facts = {"default": default, "nargs": action.nargs, "required": action.required}
            for name in action.option_strings or [f"positional {sum(name[0] != '-' for name in found)}"]:
                found[name] = {**facts, "choices": action.choices and list(action.choices)}
    return found
