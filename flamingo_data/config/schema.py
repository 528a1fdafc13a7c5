"""The JSON Schema of a loader's config, for editors."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic.json_schema import models_json_schema

from flamingo_data import checks
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import KINDS
from flamingo_data.tasks import BUILT_IN


def config_schema() -> dict[str, Any]:
    """The models' own schema, with the short forms and the choices that their validators make."""
    factories = {name: checks.import_object(name, path) for name, path in BUILT_IN.items()}
    options = {name: checks.options_model(factory) for name, factory in factories.items()}
    models: list[type[checks.Model]] = [LoaderConfig, *KINDS.values(), *options.values()]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]

    def take(model: type[checks.Model]) -> Any:
        return definitions.pop(references[model, "validation"]["$ref"].rpartition("/")[2])

    task_type = {"type": "string", "anyOf": [{"enum": list(BUILT_IN)}, {"pattern": ":", "title": "module:Class"}]}
    by_type = []
    for name, model in options.items():
        own = take(model)
        own["properties"]["type"] = {"const": name}
        parameters = inspect.signature(factories[name]).parameters.values()
        own["additionalProperties"] = any(each.kind is each.VAR_KEYWORD for each in parameters)
        by_type.append({"if": {"properties": {"type": {"const": name}}}, "then": own})
    task = {"type": "object", "properties": {"type": task_type}, "required": ["type"], "allOf": by_type}
    definitions["TaskConfig"] = {"anyOf": [task_type, task]}
    definitions["SourceConfig"] = {"anyOf": [{"type": "string"}, *map(take, KINDS.values())]}
    definitions["Limits"].update(type=["object", "null"], additionalProperties=False)
    loader = take(LoaderConfig)
    sources = loader["properties"]["sources"]
    source = sources.pop("items")
    sources["anyOf"] = [source, {"type": sources.pop("type"), "items": source}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **loader, "$defs": definitions}
