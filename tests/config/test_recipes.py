"""Every config that we ship gives batches, with its data paths pointed at generated data."""

from pathlib import Path

import pytest
import torch
import yaml

from flamingo_data import Loader
from flamingo_data.tasks.features.stored import Features, pack
from tests.support import chats
from tests.support.clips import clip
from tests.support.shards import caption_shards, mmc4_shards, write_shards
from tests.support.streams import take

ROOT = Path(__file__).parents[2]
# The others need a model, and have tests of their own.
NOT_HERE = ("prepare.yaml", "preference.yaml", "prompts.yaml", "qwen-vl.yaml", "smolvlm.yaml", "video-chats.yaml")
CONFIGS = sorted(path for path in (ROOT / "configs").glob("*.yaml") if path.name not in NOT_HERE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    data = folder / "data"
    for name in ("laion", "llava", "energon"):
        caption_shards(data / name)
    mmc4_shards(data / "mmc4")
    write_shards(data / "obelics", [8], lambda n: chats.page("Some text.", 9, "More text."))
    write_shards(data / "clips", [4], lambda n: {"mp4": clip(20), "txt": "a clip"})
    (data / "wide.mp4").write_bytes(clip(20, 240, 426))
    (data / "clips.csv").write_text("path,text\nwide.mp4,a clip\n")
    latent, text, record = torch.ones(4, 5, 2, 2), torch.ones(1, 8), {"resolution": "240p", "num_frames": 17}
    features = Features(latent, text, 4, record, scaling=torch.ones(2, 4, 1), empty_embedding=text * 0)
    write_shards(data / "features", [4], lambda n: pack(features))

    meta = data / "energon" / ".nv-meta"
    meta.mkdir()
    sample_type = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    (meta / "dataset.yaml").write_text(
        yaml.dump({"sample_type": sample_type, "field_map": {"image": "jpg", "caption": "txt"}})
    )
    (meta / "split.yaml").write_text(yaml.dump({"split_parts": {"train": ["000.tar"]}}))
    return folder


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_gives_a_batch(config, folder, tokenizer, monkeypatch):
    monkeypatch.chdir(folder)
    changes = {"sources": "data/laion"} if config.stem == "openflamingo-laion" else {}
    with Loader.from_config(config, tokenizer, workers=0, **changes) as loader:
        [batch] = take(loader, 1)
    assert len(batch["keys"]) == yaml.safe_load(config.read_text()).get("batch_size", 16)
