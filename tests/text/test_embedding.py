import json
import pickle
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flamingo_data.errors import ConfigError, MissingExtraError
from flamingo_data.text.embedding import TextEmbedder
from tests.support.encoders import TEXT_WIDTH, save_umt5

CAPTIONS = ["a red car", "the photo of a café, 猫", "", "a clip " * 400]


@pytest.fixture(scope="module")
def umt5(tmp_path_factory):
    return save_umt5(tmp_path_factory.mktemp("models") / "umt5")


def transformers_own(name, kind, captions, max_length=512):
    """Padded to the full length, in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(captions, padding="max_length", truncation=True, max_length=max_length, return_tensors="pt")
    with torch.no_grad():
        hidden = kind.from_pretrained(name).eval()(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return hidden * batch["attention_mask"][..., None], batch["attention_mask"].sum(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("captions", [CAPTIONS, CAPTIONS[:2]], ids=["with a long one", "short"])
def test_umt5_embeddings_equal_transformers_own(umt5, dtype, captions):
    expected, lengths = transformers_own(umt5, transformers.UMT5EncoderModel, [text.strip() for text in captions])
    result = TextEmbedder(umt5, dtype=dtype, device="cpu")(captions)
    assert result.lengths.tolist() == lengths.tolist()
    torch.testing.assert_close(result.values, expected.to(dtype))


@pytest.mark.models
@pytest.mark.parametrize("captions", [CAPTIONS, CAPTIONS[:2]], ids=["with a long one", "short"])
def test_t5_small_embeddings_equal_transformers_own(captions):
    expected, lengths = transformers_own("google-t5/t5-small", transformers.T5EncoderModel, captions)
    result = TextEmbedder("google-t5/t5-small", cleaning="none", device="cpu")(captions)
    assert result.lengths.tolist() == lengths.tolist()
    torch.testing.assert_close(result.values, expected.bfloat16())


def test_padded_rows_are_exactly_zero_and_no_others(umt5):
    values, lengths = TextEmbedder(umt5)(CAPTIONS)
    assert (values.shape, values.dtype) == ((4, 512, TEXT_WIDTH), torch.bfloat16)
    for rows, length in zip(values.view(torch.int16), lengths.tolist()):
        assert rows.any(dim=1).tolist() == [True] * length + [False] * (512 - length)


def test_max_length_is_honoured_and_keeps_the_end_token(umt5):
    expected, _ = transformers_own(umt5, transformers.UMT5EncoderModel, CAPTIONS, max_length=7)
    values, lengths = TextEmbedder(umt5, max_length=7, dtype="float32")(CAPTIONS)
    assert lengths.tolist() == [4, 7, 1, 7]
    torch.testing.assert_close(values, expected)


def test_values_past_float16_stay_finite(umt5, tmp_path):
    folder = shutil.copytree(umt5, tmp_path / "large")
    weights = load_file(folder / "model.safetensors")
    weights["encoder.final_layer_norm.weight"] = weights["encoder.final_layer_norm.weight"] * 1e6
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    values = TextEmbedder(folder)("a red car").values
    assert values.isfinite().all()
    assert values.abs().max() > torch.finfo(torch.float16).max


def test_a_model_can_compute_in_bfloat16(umt5):
    exact, rounded = (TextEmbedder(umt5, compute_dtype=kind)(CAPTIONS).values for kind in ("float32", "bfloat16"))
    assert not torch.equal(exact, rounded)
    assert torch.cosine_similarity(exact.float().flatten(1), rounded.float().flatten(1)).min() > 0.99


def test_captions_are_cleaned_and_hold_no_special_token(umt5):
    embedder = TextEmbedder(umt5)
    dirty, clean = embedder(["A &amp;amp; B\n\tC</s><pad>", "A & B C"]).values
    assert torch.equal(dirty, clean)
    assert TextEmbedder(umt5, cleaning="none").clean("A &amp; B") == "A &amp; B"


def test_nothing_loads_before_first_use_and_then_only_once(umt5, tmp_path):
    assert TextEmbedder().settings()["model"] == "google/umt5-xxl@main"
    (tmp_path / "later").mkdir()
    embedder = pickle.loads(pickle.dumps(TextEmbedder(tmp_path / "later")))
    shutil.copytree(umt5, tmp_path / "later", dirs_exist_ok=True)
    first = embedder("a car").values
    shutil.rmtree(tmp_path / "later")
    assert torch.equal(embedder("a car").values, first)


def test_a_diffusers_pipeline_keeps_its_tokenizer_in_another_subfolder(umt5, tmp_path):
    save_umt5(tmp_path / "text_encoder_2", tokenizer_folder=tmp_path / "tokenizer_2")
    expected = TextEmbedder(umt5)(CAPTIONS).values
    assert torch.equal(TextEmbedder(tmp_path, subfolder="text_encoder_2")(CAPTIONS).values, expected)
    assert torch.equal(TextEmbedder(tmp_path / "text_encoder_2", tokenizer=umt5)(CAPTIONS).values, expected)
    with pytest.raises(ConfigError, match="tokenizer"):
        TextEmbedder(tmp_path / "text_encoder_2")(CAPTIONS)


def test_settings_follow_the_weights_and_not_their_place(umt5, tmp_path):
    moved, retrained = shutil.copytree(umt5, tmp_path / "a" / "umt5"), save_umt5(tmp_path / "b" / "umt5", seed=1)
    assert TextEmbedder(moved).settings() == TextEmbedder(umt5).settings() != TextEmbedder(retrained).settings()


def test_a_model_with_missing_weights_or_of_another_kind_is_refused(umt5, tmp_path):
    folder = shutil.copytree(umt5, tmp_path / "partial")
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.final_layer_norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=r"lacks 1 .*final_layer_norm"):
        TextEmbedder(folder)("a car")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="Cannot load text_encoder from"):
        TextEmbedder(folder)("a car")
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(ConfigError, match="is a bert model"):
        TextEmbedder(folder)("a car")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subfolder": "nowhere"}, "nowhere, which is not a folder"),
        ({"max_length": 1}, "at least 2"),
        ({"max_length": 10**9}, "at most 16,?384"),
        ({"cleaning": "whitespaces"}, "Did you mean 'whitespace'"),
        ({"dtype": "int8"}, "Valid: bfloat16"),
        ({"device": "abacus"}, "device 'abacus' cannot be used"),
    ],
)
def test_wrong_options_are_named(umt5, options, message):
    with pytest.raises(ConfigError, match=message):
        TextEmbedder(umt5, **options)("a car")


def test_a_missing_extra_is_named(umt5, monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    with pytest.raises(MissingExtraError, match=r"flamingo_data\[features\]"):
        TextEmbedder(umt5)("a car")
