"""Imports point down the list in docs/architecture.md, and the public names are the promised ones."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import flamingo_data

PACKAGE = Path(flamingo_data.__file__).parent
LAYERS = [
    ["cli", "__main__"],
    ["tools"],
    ["integrations"],
    ["loader", "loss"],
    ["config"],
    ["tasks"],
    ["formats"],
    ["documents"],
    ["runtime"],
    ["stream"],
    ["state"],
    ["task", "sample", "descriptions", "batch"],
    ["order", "curation"],
    ["media", "text"],
    ["sources"],
    ["stores"],
]
BASE = ["common", "errors"]
DEPTH = {name: depth for depth, names in enumerate([*LAYERS, BASE]) for name in names}


def imported_names(tree):
    """The package's dotted names that a module imports, also by a string such as "flamingo_data.module:name"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"flamingo_data\.[\w.]+:\w+", str(node.value)):
            names = [node.value.replace(":", ".")]
        else:
            continue
        yield from (name for name in names if name.startswith("flamingo_data."))


def imported_parts(path):
    return (name.split(".")[1] for name in imported_names(ast.parse(path.read_text(encoding="utf-8"))))


@pytest.mark.parametrize(
    "part",
    sorted(
        {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
        - {"__init__"}
    ),
)
def test_imports_point_down(part):
    paths = [PACKAGE / f"{part}.py"] if (PACKAGE / f"{part}.py").exists() else list((PACKAGE / part).rglob("*.py"))
    assert part in DEPTH
    for path in paths:
        upward = {name for name in imported_parts(path) if DEPTH.get(name, -1) < DEPTH[part] and name != "__version__"}
        assert not upward, path


def modules():
    """Each module's dotted name, with its syntax tree."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_text(encoding="utf-8")) for name, path in paths.items()}


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for module, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(module)
    assert not {name: found for name, found in places.items() if len(found) > 1}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too. The version is a constant, so it does not."""
    trees, imports = modules(), defaultdict(set)
    for module, tree in trees.items():
        for name in imported_names(tree):
            target = name if name in trees else name.rpartition(".")[0]
            if name != "flamingo_data.__version__" and target != module:
                imports[module].add(target)
    TopologicalSorter(imports).prepare()  # Its CycleError lists a circle.


def test_reading_shards_needs_no_torch():
    paths = [path for room in ("sources", "stores") for path in (PACKAGE / room).glob("[a-z]*")]
    modules = [f"flamingo_data.{path.parent.name}.{path.stem}" for path in paths]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"], check=True
    )


def test_every_public_name_imports_and_is_in_the_manual():
    manual = (Path(__file__).parent.parent / "docs/reference/api.md").read_text(encoding="utf-8")
    for name in flamingo_data.__all__:
        assert getattr(flamingo_data, name).__name__ == name
        assert f"`{name}" in manual


def private_uses(source, members):
    """The lines that name one of `members` on anything but `self` or `cls`, or in `getattr` and its kin."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            names = [getattr(argument, "value", None) for argument in node.args[1:2]]
        else:
            continue
        if any(name in members for name in names):
            yield node.lineno


def test_only_loader_py_touches_a_loaders_private_members():
    """Adapters and tools use `LoaderControl`."""
    own = PACKAGE / "loader.py"
    [loader] = [node for node in ast.parse(own.read_text("utf-8")).body if getattr(node, "name", None) == "Loader"]
    names = {node.name for node in loader.body if isinstance(node, ast.FunctionDef)}
    names |= {
        node.attr
        for node in ast.walk(loader)
        if getattr(getattr(node, "value", None), "id", None) == "self" and isinstance(node, ast.Attribute)
    }
    members = {name for name in names if re.match("_[a-z]", name)}
    assert list(private_uses("self._config\nself.loader._config\nhasattr(x, '_load')", members)) == [2, 3]

    paths = [*PACKAGE.rglob("*.py"), *(Path(__file__).parent.parent / "scripts").rglob("*.py")]
    uses = [
        f"{path}:{line}" for path in paths if path != own for line in private_uses(path.read_text("utf-8"), members)
    ]
    assert not uses
