"""The benchmark runs. What it measures is for docs/performance.md, not for a test."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from flamingo_data.tools.demo import write_demo_data

SCRIPT = Path(__file__).parent.parent / "scripts" / "benchmark.py"


@pytest.mark.peers
@pytest.mark.timeout(600)
def test_the_benchmark_compares_loaders_on_any_shards(tmp_path):
    demo = write_demo_data(tmp_path / "demo")
    loaders = ["open-flamingo", "webdataset", "energon", "spdl", "turboloader", "flamingo_data", "decode-only"]
    parts = ["throughput", "fidelity", "validate", "soak"]
    options = ["--laion", demo.laion, "--tokenizer", demo.tokenizer, "--rounds=1", "--seconds=0.1", "--soak-seconds=1"]
    outputs = ["--json", tmp_path / "results.json", "--chart", tmp_path / "chart.svg"]
    subprocess.run([sys.executable, SCRIPT, *parts, *options, *outputs, "--only", *loaders], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == parts
    assert [row["loader"] for row in results["throughput"]] == loaders
    assert results["fidelity"][0]["largest"] <= 2
    assert "flamingo_data" in (tmp_path / "chart.svg").read_text()
