#!/usr/bin/env python
"""Writes docs/reference/config.md from the config's schema. Run it after changing a key."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flamingo_data.config.schema import config_schema

Schema = Mapping[str, Any]

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "config.md"
INTRODUCTION = """\
<!-- Written by scripts/config_reference.py. Change the schema, and run that. -->
# Config keys

These are the keys of a config, and the keywords of [`Loader`](api.md#the-loader). `flamingo-data schema` prints them
as a JSON Schema. An unknown key is an error, and relative paths start at the working directory.

Values mean what they look like: `010` is ten, `"32"` and `"true"` serve as a number and a flag, and `2024`, `007`,
`16:9` or a date as text. `1.10`, `no` and `on` need quotes to be text."""
#: The mappings that keys hold, by their names in the schema.
SECTIONS = {
    "PackingConfig": "Packing",
    "TokenizerConfig": "Tokenizer",
    "ImageProcessorConfig": "Image processor",
    "ProcessorConfig": "Processor",
    "Cache": "Cache",
    "ConditionConfig": "Condition",
    "KeyListConfig": "Key list",
    "JoinConfig": "Join",
}
LINKS = {
    **{name: f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for name, title in SECTIONS.items()},
    "SourceConfig": "[source](#sources)",
    "TaskConfig": "[task](#tasks)",
    "Limits": "[limits](bad-data.md#limits)",
}
#: Where a key, or a type of task, is explained.
PAGES = {
    "balance": "../guides/mixing.md#even-steps",
    "batches_per_epoch": "../guides/epochs.md#the-endless-stream",
    "cache": "stores.md#cache",
    "energon": "energon.md",
    "epoch_mode": "../guides/epochs.md",
    "equal_steps": "../guides/epochs.md#filler",
    "evaluate": "../guides/epochs.md#evaluation",
    "fast_decode": "../performance.md",
    "filter": "curation.md",
    "group": "../guides/distributed.md#ranks",
    "image_processor": "tasks.md#image-processors",
    "lanes": "guarantees.md#lanes",
    "loss_weighting": "../guides/loss.md#weights",
    "manifest": "video.md#manifests",
    "mix_by": "../guides/mixing.md#mixing",
    "on_change": "../guides/resume.md#changing-a-run",
    "on_shard_error": "bad-data.md#kinds-of-trouble",
    "packing": "../guides/mixing.md#packing",
    "processes": "guarantees.md#processes-and-memory",
    "processor": "../guides/processors.md",
    "rank": "../guides/distributed.md#ranks",
    "shards": "sources.md#formats",
    "shuffle": "guarantees.md#order",
    "stand_ins": "../guides/distributed.md#stand-ins",
    "state_dir": "../guides/resume.md#a-folder-of-states",
    "storage_options": "stores.md#stores",
    "uint8_images": "../guides/start.md#bytes-to-the-device",
    "weight": "../guides/mixing.md",
    "window_bytes": "guarantees.md#windows",
}
TASK_PAGES = {
    "caption": "tasks.md#captions",
    "clip": "../guides/clip.md",
    "conversation": "conversations.md#options",
    "features": "features.md#the-features-task",
    "interleaved": "tasks.md#interleaved-documents",
    "mmc4": "tasks.md#mmc4-documents",
    "preference": "../guides/preference.md",
    "text": "tasks.md#text",
    "video": "video.md",
}
TYPES = {"string": "text", "boolean": "flag", "array": "list", "object": "mapping"}


def reference() -> str:
    return "\n\n".join(_paragraphs(config_schema())) + "\n"


def _paragraphs(schema: Schema) -> Iterator[str]:
    definitions = schema["$defs"]
    yield from (INTRODUCTION, "## Loader", _table(schema))
    kinds = [kind for kind in definitions["SourceConfig"]["anyOf"] if "properties" in kind]
    shared = {key for key in kinds[0]["properties"] if all(key in kind["properties"] for kind in kinds)}
    yield from ("## Sources", "A source is a shard pattern, or a mapping. Every kind has these keys:")
    yield _table(kinds[0], without=set(kinds[0]["properties"]) - shared)
    for kind in kinds:
        yield from (f"### With `{kind['required'][0]}`", kind["description"], _table(kind, without=shared))
    for name, title in SECTIONS.items():
        yield from filter(None, (f"## {title}", definitions[name].get("description"), _table(definitions[name])))
    yield "## Tasks"
    yield (
        "A task is a type, or a mapping of `type` and options. The type may be the `module:Class` of\n"
        "[your own](../guides/own-task.md). An empty default is explained on the task's page. With a `processor`,\n"
        "tasks have [other options](../guides/processors.md#tasks)."
    )
    for case in definitions["TaskConfig"]["anyOf"][1]["allOf"]:
        name, options = case["if"]["properties"]["type"]["const"], case["then"]
        yield from (f"### `{name}`", f"[Explained here]({TASK_PAGES[name]}).")
        yield _table(options.get("anyOf", [options])[0], without={"type"}, explains=False)


def _table(model: Schema, without: set[str] | None = None, explains: bool = True) -> str:
    rows = [["Key", "Type", "Default", "Meaning"]]
    for key, field in model["properties"].items():
        if key not in (without or ()):
            name = f"[`{key}`]({PAGES[key]})" if explains and key in PAGES else f"`{key}`"
            default = "required" if key in model.get("required", ()) else _default(field.get("default"))
            meaning = field.get("description", "").replace("|", "\\|").replace("<", "\\<")
            rows.append([name, ", ".join(dict.fromkeys(_types(field))), default, meaning])
    columns = 4 if explains else 3
    header, *body = (f"| {' | '.join(row[:columns])} |" for row in rows)
    return "\n".join([header, "|---" * columns + "|", *body])


def _types(field: Schema) -> Iterator[str]:
    if "$ref" in field:
        yield LINKS.get(field["$ref"].rpartition("/")[2], "mapping")
    elif "anyOf" in field:
        yield from (name for choice in field["anyOf"] for name in _types(choice))
    elif "enum" in field or "const" in field:
        yield from (f"`{value}`" for value in field.get("enum") or [field["const"]])
    else:
        names = field.get("type", "any")
        inner = field.get("items") or field.get("additionalProperties")
        of = f" of {next(_types(inner))}" if isinstance(inner, Mapping) and "$ref" in inner else ""
        yield from (
            TYPES.get(name, name) + of for name in ([names] if isinstance(names, str) else names) if name != "null"
        )


def _default(value: Any) -> str:
    if value in (None, "", []) or isinstance(value, Mapping):
        return ""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return f"{value:,}".removesuffix(".0")
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
