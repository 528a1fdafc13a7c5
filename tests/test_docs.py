"""The manual's snippets run, and its links lead somewhere.

A page runs from top to bottom in an empty folder. Its `python` blocks share a namespace, its `sh` blocks go to bash,
and a `yaml` block that starts with `# NAME.yaml` is saved. Blocks of other languages are only for reading.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def program(page):
    steps = []
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            steps.append(code)
        elif language == "sh":
            steps.append(
                f"__import__('subprocess').run(['bash', '-e', '-o', 'pipefail', '-c', {code!r}], check=True)\n"
            )
        elif language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", code)):
            steps.append(f"__import__('pathlib').Path({name[1]!r}).write_text({code!r}, encoding='utf-8')\n")
    return "".join(steps)


@pytest.mark.docs
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=name_of)
def test_the_snippets_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text(program(page), encoding="utf-8")
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env={**os.environ, "PATH": path, "HF_HUB_OFFLINE": "1"}, check=True
    )


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in prose(PAGES[0])] == []


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "Run scripts/config_reference.py."


def test_the_pages_that_code_and_configs_name_exist():
    files = [path for folder in ("flamingo_data", "scripts") for path in (ROOT / folder).rglob("*.py")]
    texts = (path.read_text(encoding="utf-8") for path in [*files, *(ROOT / "configs").rglob("*.yaml")])
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert named <= set(map(name_of, PAGES))
