"""The keys of a source that choose and change its samples."""

from __future__ import annotations

import glob
import os
import re
from typing import Annotated, Any, Callable, Optional, Union

from pydantic import AfterValidator, BeforeValidator
from pydantic import Field as Constraints

from flamingo_data.common import checks
from flamingo_data.common.checks import Flag, Model, Number, Object, PathText, Text, option
from flamingo_data.common.limits import Limits
from flamingo_data.curation import Curation
from flamingo_data.curation.conditions import Condition
from flamingo_data.curation.fields import KEY, Field
from flamingo_data.curation.index_cache import SideFiles
from flamingo_data.curation.matching import check_lookups
from flamingo_data.curation.options import ConditionSetting, FieldName, Missing, conditions_of
from flamingo_data.curation.probe import check_fields
from flamingo_data.curation.side_files import Wanted
from flamingo_data.curation.steps import Lookup
from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import expand_braces, expand_shards
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import has_wildcard, label_of, scheme_of
from flamingo_data.stores.object_stores import list_shards

#: From a folder or a glob, to its files.
_Expand = Callable[[str, Limits, Any], list[str]]
# What the hub, Spark and img2dataset leave beside the files of a table.
_NO_LIST = re.compile(r"(/_[^/]*|/README[^/]*|/LICENSE[^/]*|\.md|\.crc|_stats\.json)$")


_Suffix = Annotated[Text, AfterValidator(lambda suffix: suffix.lstrip(".").lower())]
_Files = Union[PathText, Annotated[list[PathText], Constraints(min_length=1)]]
_Weights = Annotated[dict[FieldName, Annotated[Number, Constraints(ge=0)]], Constraints(min_length=1)]


class _LookupConfig(Model):
    column: Optional[Text] = option(None, "The file's column of keys; by default the one named like the field.")
    field: FieldName = option(KEY, "What is looked up; by default the sample's key.")
    may_match_nothing: Flag = option(False, "Go on though it is empty, or its keys are unlike the samples'.")

    def lookup(self, files: SideFiles, missing: str, member: str = "") -> Lookup:
        return Lookup(files.index(), Field.parse(self.field), missing == "keep", member, self.may_match_nothing)

    @property
    def key_columns(self) -> tuple[str, ...]:
        member, path = Field.parse(self.field)
        return (self.column,) if self.column else ("key", KEY) if member == KEY else ((member, *path)[-1], self.field)


class KeyListConfig(_LookupConfig):
    """A list of keys."""

    file: _Files = Constraints(description="Text with a key on each line, a table, or a .npy file; one or several.")
    missing: Missing = option("skip", "Whether a sample without the field is skipped or kept.")


class JoinConfig(_LookupConfig):
    """A table with a row for each sample."""

    table: _Files = Constraints(description="Parquet, CSV or JSONL; one file or several.")
    name: _Suffix = option("join", "The member that a sample's row becomes.")
    missing: Missing = option("skip", "Whether a sample without a row is skipped or kept.")


def _several(key: str) -> BeforeValidator:
    """One or several, each a mapping or just its files. Plain names in a list are the parts of one."""

    def expand(setting: Any) -> list[Any]:
        settings = checks.as_list(setting)
        if settings and all(isinstance(each, (str, os.PathLike)) for each in settings):
            return [{key: settings}]
        return [{key: each} if isinstance(each, (str, os.PathLike)) else each for each in settings]

    return BeforeValidator(expand)


class CurationConfig(Model):
    """They act in this order."""

    exclude: Annotated[list[KeyListConfig], _several("file")] = option([], "Lists of samples to leave out.")
    include: Annotated[list[KeyListConfig], _several("file")] = option([], "Lists that a sample must be in.")
    join: Annotated[list[JoinConfig], _several("table")] = option([], "Tables that add a row to each sample.")
    members: dict[_Suffix, Union[FieldName, list[FieldName], _Weights]] = option(
        {}, "Each suffix that the task asks for, to where it is found: {txt: [caption, 'json[alt]']}. A mapping draws."
    )
    filter: Union[dict[Text, ConditionSetting], Text, Object, None] = option(
        None, "Each field, to what it must be: {'json[similarity]': {min: 0.3}}. Or a function, as module:name."
    )
    map: Union[Text, Object, None] = option(None, "A function from a Sample to a Sample or a Skip, as module:name.")
    ignore: Annotated[list[FieldName], BeforeValidator(checks.as_list)] = option(
        [], "Members and fields to pass over, though they hold content: [mask.png, history]."
    )

    @property
    def runs_code(self) -> bool:
        """If so, there is no telling which fields are used."""
        return self.map is not None or not (self.filter is None or isinstance(self.filter, dict))

    def fields(self) -> list[Field]:
        """The stored fields that these keys name."""
        made = {KEY, *(join.name for join in self.join)}
        fields = [field for field in self._named_fields() if field.member not in made]
        return [field.inner or field for field in fields]

    def curation(self, shards: Source, limits: Limits, storage_options: Any, where: str) -> Curation:
        """Index the lists and tables if need be, and check the fields against the data."""

        def side_files(names: str | list[str], wanted: Wanted, expand: _Expand = expand_shards) -> SideFiles:
            found = [
                each for name in checks.as_list(names) for each in _locations(name, limits, storage_options, expand)
            ]
            return SideFiles(found, wanted, limits, storage_options)

        def key_list(config: KeyListConfig, expand: _Expand = expand_shards) -> Lookup:
            return config.lookup(side_files(config.file, Wanted(config.key_columns), expand), config.missing)

        def table(config: JoinConfig) -> Lookup:
            paths = [field.path for field in self._named_fields() if field.member == config.name]
            columns = tuple(sorted({path[0] for path in paths if path}))
            wanted = Wanted(config.key_columns, columns, self.runs_code or not paths or not all(paths))
            return config.lookup(side_files(config.table, wanted), config.missing, config.name)

        if len({join.name for join in self.join}) < len(self.join):
            raise ConfigError(f"{where}.join has several tables of one name. Give each a name of its own.")
        curation = Curation(
            filter=None if isinstance(self.filter, dict) else _function(f"{where}.filter", self.filter),
            map=_function(f"{where}.map", self.map),
            ignore=list(map(Field.parse, self.ignore)),
            conditions=self._conditions(),
            aliases=self._aliases(),
            weights={suffix: [*each.values()] for suffix, each in self.members.items() if isinstance(each, dict)},
            exclude=[key_list(each, _every_list) for each in self.exclude],
            include=list(map(key_list, self.include)),
            joins=list(map(table, self.join)),
        )
        check_fields(curation, shards, limits, where)
        check_lookups(curation, shards, limits, where)
        return curation

    def _aliases(self) -> dict[str, list[Field]]:
        return {
            suffix: list(map(Field.parse, [names] if isinstance(names, str) else names))
            for suffix, names in self.members.items()
        }

    def _conditions(self) -> list[Condition]:
        return conditions_of(self.filter, "filter") if isinstance(self.filter, dict) else []

    def _named_fields(self) -> list[Field]:
        """Without those of a filter that `members` makes."""
        aliases = self._aliases()
        fields = [Field.parse(each.field) for each in (*self.exclude, *self.include, *self.join)]
        fields += [field for choices in aliases.values() for field in choices]
        return fields + [each.field for each in self._conditions() if each.field.member not in aliases]


def _locations(name: str, limits: Limits, storage_options: Any, expand: _Expand) -> list[str]:
    if scheme_of(name) == "pipe":
        raise ConfigError("A list or a table must be a file, here or in a store, and not a pipe.")
    if scheme_of(name) == "file":
        name = os.path.abspath(os.path.expanduser(name.removeprefix("file://")))
    if "{" in name and not os.path.exists(name):
        return [
            each for part in expand_braces(name, limits) for each in _locations(part, limits, storage_options, expand)
        ]
    is_glob = has_wildcard(name) and not scheme_of(name).startswith("http") and not os.path.exists(name)
    if is_glob or name.endswith("/") or os.path.isdir(name):
        return expand(name, limits, storage_options)
    return [name]


def _every_list(name: str, limits: Limits, storage_options: Any) -> list[str]:
    """The files of a folder or a glob, whatever their formats. A list that was passed over would remove nothing."""
    if scheme_of(name) in ("http", "https"):
        return [name]
    if scheme_of(name) == "file":
        pattern = os.path.join(glob.escape(name), "**") if os.path.isdir(name) else name
        found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    else:
        found = list_shards(name if has_wildcard(name) else f"{name}**", limits, storage_options)
    if not (found := [each for each in found if not _NO_LIST.search(each)]):
        raise ConfigError(f"There is no list in {label_of(name)}. Check the path.")
    return found


def _function(where: str, setting: Any) -> Callable[[Any], Any] | None:
    if isinstance(setting, str) and not all(part.isidentifier() for part in setting.replace(":", ".", 1).split(".")):
        raise ConfigError(
            f"{where} cannot be {setting!r}, since text is never evaluated. Name a function, as in my_module:keep, "
            "or give a filter its conditions, as in {'json[similarity]': {min: 0.3}}."
        )
    function = checks.import_object(where, setting) if isinstance(setting, str) else setting
    if function is not None and not callable(function):
        raise ConfigError(f"{where} must be a function of a Sample, not {function!r:.60}.")
    return function
