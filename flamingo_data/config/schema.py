"""The JSON Schema of a loader's config, for editors."""

from __future__ import annotations

from itertools import chain
from typing import Any

from pydantic.json_schema import models_json_schema

from flamingo_data.common import checks
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import KINDS
from flamingo_data.tasks import BUILT_IN, options_models


def config_schema() -> dict[str, Any]:
    """The models' own schema, with the short forms and the choices that their validators make."""
    options = {name: options_models(name) for name in BUILT_IN}
    models: list[type[checks.Model]] = [LoaderConfig, *KINDS.values(), *chain(*options.values())]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]

    def take(model: type[checks.Model]) -> Any:
        return definitions.pop(references[model, "validation"]["$ref"].rpartition("/")[2])

    task_type = {"type": "string", "anyOf": [{"enum": list(BUILT_IN)}, {"pattern": ":", "title": "module:Class"}]}
    own = {name: list(map(take, by_format)) for name, by_format in options.items()}
    for keys in chain(*own.values()):
        keys["properties"]["type"] = task_type
    # With the template `interleaved`, a conversation has the options of that task.
    interleaved = own["interleaved"][0]
    as_template = {**interleaved["properties"], "template": {"const": "interleaved"}}
    own["conversation"].append({**interleaved, "properties": as_template, "required": ["template"]})
    by_type = [{"if": {"properties": {"type": {"const": name}}}, "then": {"anyOf": keys}} for name, keys in own.items()]
    task = {"type": "object", "properties": {"type": task_type}, "required": ["type"], "allOf": by_type}
    definitions["TaskConfig"] = {"anyOf": [task_type, task]}
    definitions["SourceConfig"] = {"anyOf": [{"type": "string"}, *map(take, KINDS.values())]}
    definitions["Limits"]["type"] = ["object", "null"]
    loader = take(LoaderConfig)
    sources = loader["properties"]["sources"]
    source = sources.pop("items")
    sources["anyOf"] = [source, {"type": sources.pop("type"), "items": source}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **loader, "$defs": definitions}
