"""The JSON Schema of a loader's config, for editors."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import models_json_schema

from flamingo_data.common import checks
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import KINDS
from flamingo_data.tasks import BUILT_IN, options_of
from flamingo_data.tasks.conversation.task import ConversationTask


def config_schema() -> dict[str, Any]:
    """The models' own schema, with the short forms and the choices that their validators make."""
    tasks = {name: checks.import_object(name, path) for name, path in BUILT_IN.items()}
    options = {name: options_of(name, task) for name, task in {**tasks, "conversation": ConversationTask}.items()}
    models: list[type[checks.Model]] = [LoaderConfig, *KINDS.values(), *options.values()]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]

    def take(model: type[checks.Model]) -> Any:
        return definitions.pop(references[model, "validation"]["$ref"].rpartition("/")[2])

    task_type = {"type": "string", "anyOf": [{"enum": list(BUILT_IN)}, {"pattern": ":", "title": "module:Class"}]}
    own = {name: take(model) for name, model in options.items()}
    for keys in own.values():
        keys["properties"]["type"] = task_type
    # With the template `interleaved`, a conversation has the options of that task.
    as_template = {**own["interleaved"]["properties"], "template": {"const": "interleaved"}}
    as_interleaved = {**own["interleaved"], "properties": as_template, "required": ["template"]}
    own["conversation"] = {"anyOf": [own["conversation"], as_interleaved]}
    by_type = [{"if": {"properties": {"type": {"const": name}}}, "then": keys} for name, keys in own.items()]
    task = {"type": "object", "properties": {"type": task_type}, "required": ["type"], "allOf": by_type}
    definitions["TaskConfig"] = {"anyOf": [task_type, task]}
    definitions["SourceConfig"] = {"anyOf": [{"type": "string"}, *map(take, KINDS.values())]}
    definitions["Limits"]["type"] = ["object", "null"]
    loader = take(LoaderConfig)
    sources = loader["properties"]["sources"]
    source = sources.pop("items")
    sources["anyOf"] = [source, {"type": sources.pop("type"), "items": source}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **loader, "$defs": definitions}
