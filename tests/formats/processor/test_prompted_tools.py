"""The recipes of preference pairs and of prompts, and what the commands show of them."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from flamingo_data import Loader
from tests.support.commands import run, run_json
from tests.support.pairs import asking_processor
from tests.support.shards import encode
from tests.support.vlms import pictures

pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def config(tmp_path):
    """A shipped recipe, on two rows as RLAIF-V has them."""

    def write(recipe):
        texts = [("What?", "Noise.", "A cat on a mat."), ("And what is this?", "More.", "A dog.")]
        rows = [
            {"id": f"pair{number}", "image": {"bytes": encode(image), "path": None}, "image_path": "coco/1.jpg"}
            | dict(zip(("question", "chosen", "rejected"), texts[number]))
            for number, image in enumerate(pictures((64, 64), (32, 64)))
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
        asking_processor("qwen3").save_pretrained(tmp_path / "model")
        keys = yaml.safe_load((CONFIGS / f"{recipe}.yaml").read_text())
        keys |= {"sources": str(tmp_path / "a.parquet"), "processor": str(tmp_path / "model"), "evaluate": True}
        (tmp_path / "c.yaml").write_text(yaml.dump(keys))
        return str(tmp_path / "c.yaml")

    return write


def cards(config, tmp_path):
    run("preview", config, "--output", str(tmp_path / "page.html"))
    return (tmp_path / "page.html").read_text("utf-8").split("<article")[1:]


def text_of(html):
    return re.sub("<[^>]*>", "", html)


def test_a_preview_shows_each_pair_side_by_side(config, tmp_path):
    shown = cards(config("preference"), tmp_path)
    titles = [re.search(r"(pair\d).*?(chosen|rejected)", text_of(card)).groups() for card in shown]
    assert titles == [(f"pair{number}", side) for number in (0, 1) for side in ("chosen", "rejected")]
    trained = ["".join(re.findall(r'class="loss"[^>]*>([^<]*)', card)) for card in shown]
    assert trained == ["Noise.", "A cat on a mat.", "More.", "A dog."]
    assert [re.findall(r"× (\d+)</span></figcaption>", card) for card in shown] == [["16"], ["16"], ["8"], ["8"]]


def test_a_preview_shows_each_prompt_with_its_record(config, tmp_path):
    first, second = map(text_of, cards(config("prompts"), tmp_path))
    assert re.search(r"pair0.*What\?.*assistant\n.*chosen: &quot;Noise.", first, re.DOTALL)
    assert re.search(r"pair1.*× 8.*And what is this\?", second, re.DOTALL)


@pytest.mark.parametrize("recipe", ["preference", "prompts"])
def test_a_deep_validation_reports_their_tokens_and_padding(config, recipe):
    [trial] = run_json("validate", config(recipe), "--deep")["deep"]
    [source] = trial["sources"]
    assert (source["accepted"], source["tokens_per_image"]["most"]) == (2, 18)
    assert "json[question]" in source["fields"]["used"]
    [batch] = Loader.from_config(config(recipe), workers=0)
    assert trial["padding"] == {"tokens": pytest.approx(1 - batch["attention_mask"].double().mean().item())}
