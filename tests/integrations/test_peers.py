"""OpenFlamingo's released code, on our loaders."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from flamingo_data.tools.demo import write_demo_data

ROOT = Path(__file__).parents[2]


@pytest.mark.peers
def test_open_flamingos_train_loop_trains_for_two_epochs(tmp_path):
    write_demo_data(tmp_path)
    peer = Path(os.environ["FLAMINGO_PEERS"], "of")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, peer, peer / "open_flamingo" / "train"]))}
    command = [sys.executable, "-m", "tests.support.train_with_open_flamingo", str(tmp_path)]
    output = subprocess.check_output(command, env={**os.environ, **variables, "WANDB_MODE": "disabled"}, text=True)
    losses = [(float(laion), float(mmc4)) for laion, mmc4 in re.findall(r"LAION: ([\d.]+).*MMC4: ([\d.]+)", output)]
    assert len(losses) == 16
    assert all(last < 0.9 * first for first, last in zip(losses[0], losses[-1]))
