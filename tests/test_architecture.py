"""Imports point down the list in docs/architecture.md, and the public names are the promised ones."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flamingo_data

PACKAGE = Path(flamingo_data.__file__).parent
LAYERS = [
    ["cli", "__main__"],
    ["tools"],
    ["integrations"],
    ["loader"],
    ["config"],
    ["tasks"],
    ["formats"],
    ["documents"],
    ["runtime"],
    ["stream"],
    ["state"],
    ["task", "descriptions"],
    ["order", "curation"],
    ["media", "text"],
    ["sources"],
    ["stores"],
]
BASE = ["common", "errors"]
DEPTH = {name: depth for depth, names in enumerate([*LAYERS, BASE]) for name in names}


def imported_parts(path):
    """Also those that are imported by name, from a string."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"flamingo_data\.[\w.]+:\w+", str(node.value)):
            names = [node.value]
        else:
            continue
        yield from (re.split("[.:]", name)[1] for name in names if name.startswith("flamingo_data."))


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
