import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from transformers import CLIPImageProcessor

from flamingo_data import Loader, Skip, Task
from flamingo_data.tasks.features.stored import Features, pack
from tests.support import chats
from tests.support.clips import clip, number_of
from tests.support.commands import put, refusal, run, run_json, write_shard
from tests.support.pages import chromium, parse, screenshot
from tests.support.shards import encode, level_at, write_tar

ORANGE = (240, 130, 20)
MARKUP = """</p></title><script>document.title = 1</script><img src=x onerror="alert('x')"> &amp; <!--"""


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    for kind in chats.KINDS:
        tokenizer = chats.chat_tokenizer(kind)
        tokenizer.add_special_tokens({"pad_token": "<PAD>"})
        tokenizer.save_pretrained(folder / kind)
    return {kind: str(folder / kind) for kind in chats.KINDS}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def config(tokenizers, captions):
    """Writes a config, by default of captions."""

    def write(**keys):
        usual = {"sources": captions, "task": "caption", "tokenizer": tokenizers["bpe"], "batch_size": 4}
        return put(Path("config.yaml"), yaml.safe_dump({**usual, "image_processor": {"size": 28}, **keys}))

    return write


def preview(config, *options):
    """The page, and what --json says."""
    result = run_json("preview", config, *options)
    return parse(Path(result["output"]).read_text("utf-8")), result


def shard(name="shard.tar", **samples):
    write_shard(name, samples.items())
    return name


def first_batch(config, **changes):
    return next(iter(Loader.from_config(config, batches_per_epoch=1, workers=0, **changes)))


def shades(node):
    return pytest.approx([np.median(picture) for picture in node.pictures()], abs=3)


def orange_caption(text="a cat"):
    return {"png": encode(Image.new("RGB", (40, 30), ORANGE), "PNG"), "txt": text.encode()}


def test_documents_are_the_loaders_own_with_images_in_place_and_loss_marked(config, documents):
    path = config(sources=documents, task={"type": "mmc4", "max_tokens": 128})
    page, result = preview(path, "--batches", 1)
    batch, tokenizer = first_batch(path), Loader.from_config(path, batches_per_epoch=1).tokenizer

    assert page.all("main")[0].texts(".key") == batch["keys"]
    for row, ids, mask, labels in zip(page.all(".row"), batch["input_ids"], batch["attention_mask"], batch["labels"]):
        assert "".join(row.texts(".chunk")) == tokenizer.decode(ids[mask == 1])
        assert "".join(row.texts("span.loss")) == tokenizer.decode(labels[labels != -100])
        assert row.texts(".facts") == [
            f"{mask.sum()} tokens · {(labels != -100).sum()} loss · {128 - mask.sum()} padding"
        ]
        for sentence, chunk in enumerate(row.all(".chunk")):
            assert shades(chunk) == [level_at(sentence)]
    counts = result["tokens"]
    assert (counts["loss"], counts["image"]) == ((batch["labels"] != -100).sum(), batch["num_images"].sum())
    assert (counts["padding"], sum(counts.values())) == ((batch["attention_mask"] == 0).sum(), 4 * 128)
    assert result["batches"][0]["fields"]["images"]["shape"] == [4, 6, 3, 28, 28]


@pytest.mark.parametrize(
    "keys", [{}, {"uint8_images": True}, {"image_processor": {"size": 32, "mean": [0.1, 0.5, 0.9], "std": 0.3}}]
)
def test_pictures_have_their_true_colours(config, keys):
    page, _ = preview(config(sources=shard(a=orange_caption()), evaluate=True, **keys))
    assert np.abs(page.pictures()[0] - np.array(ORANGE)).max() <= 3


def test_an_image_processor_that_is_called_as_it_is_is_undone_too(config):
    CLIPImageProcessor(resample=Image.Resampling.LANCZOS, image_mean=[0.2, 0.4, 0.6]).save_pretrained("processor")
    page, _ = preview(config(sources=shard(a=orange_caption()), evaluate=True), "--image-processor", "processor")
    assert page.pictures()[0].shape == (224, 224, 3)
    assert np.abs(page.pictures()[0] - np.array(ORANGE)).max() <= 3


def test_packed_rows_are_shown_by_segment(config):
    path = config(packing={"max_tokens": 64})
    page, _ = preview(path, "--batches", 1)
    assert [row.texts(".key")[1:] for row in page.all(".row")] == first_batch(path)["keys"]
    assert len(page.all(".segment")) > 2 * len(page.all(".row"))
    for segment in page.all(".segment"):
        [key] = segment.texts(".key")
        assert segment.texts(".chunk") == [f"<image>photo {key}<|endofchunk|></s>"]
        assert shades(segment) == [40 + int(key) % 16 * 10]


@pytest.mark.parametrize("kind", chats.KINDS)
def test_only_answers_are_marked_and_every_character_survives(config, tokenizers, kind):
    question, answer = "What is  this 猫?", "A café cat 🙂🙂.\nYes \ufffd it is."
    sample = chats.members({"conversations": chats.turns(f"<image>\n{question}", answer)}, 90)
    path = config(sources=shard(a=sample), task="conversation", tokenizer=tokenizers[kind], evaluate=True)
    [row] = preview(path)[0].all(".row")
    assert f"USER: <image>\n{question} ASSISTANT: {answer}</s>" in row.text.replace("<image> \n", "<image>\n")
    assert "".join(row.texts("span.loss")).strip() == f"{answer}</s>"


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ({"placeholder": {"tokens": "<image>", "patch_size": 7}}, ["<image> × 16"] * 2),
        ({"placeholder": {"patch_size": 7, "use_im_start_end": True}}, ["18 tokens"] * 2),
        (
            {"placeholder": {"tokens": "<image>", "patch_size": 7}, "aspect": {"mode": "keep", "short_side": 14}},
            ["<image> × 8", "<image> × 12"],
        ),
    ],
)
@pytest.mark.parametrize("kind", [{"type": "conversation"}, {"type": "interleaved", "format": "neva"}])
def test_runs_of_patch_tokens_are_collapsed_also_where_images_touch(config, kind, task, labels):
    images = chats.picture(60, 40, 20), chats.picture(200, 20, 60)
    chat = chats.members({"conversations": chats.turns("<image><image>Which one?", "The red one")}, *images)
    sample = chat if kind["type"] == "conversation" else chats.page(*images, "Two dogs.")
    page, _ = preview(config(sources=shard(a=sample), task={**kind, **task}, evaluate=True))
    assert (page.texts("figcaption"), shades(page)) == (labels, [60, 200])
    assert not re.search("<image>|<extra_id_", "".join(page.texts(".text")))
    if "aspect" in task:
        assert [picture.shape[:2] for picture in page.pictures()] == [(14, 28), (42, 14)]


def test_mixed_sources_each_keep_their_own_placeholders(config):
    chat = chats.members({"conversations": chats.turns("<image>What?", "A cat")}, 90)
    task = {"type": "conversation", "placeholder": {"tokens": "<image>", "patch_size": 14}}
    sources = [
        {"name": "photos", "shards": shard("photos.tar", photo=orange_caption())},
        {"name": "chats", "shards": shard("chats.tar", chat=chat), "task": task},
    ]
    page, _ = preview(config(sources=sources, evaluate=True))
    shown = {row.texts(".key")[0]: row.texts("figcaption") for row in page.all(".row")}
    assert shown == {"photo": ["<image>"], "chat": ["<image> × 4"]}
    assert {"photos1", "chats1"} <= set(page.texts(".line"))


def strips(node):
    return [[number_of(frame) for frame in strip.pictures()] for strip in node.all(".strip")]


@pytest.mark.parametrize("uint8", [False, True])
def test_a_clip_is_a_strip_of_its_frames_with_padding_marked(config, uint8):
    samples = {"long": {"mp4": clip(15), "txt": b"a cat"}, "short": {"mp4": clip(5, first=100), "txt": b"a dog"}}
    task = {"type": "video", "sampler": "short_clip", "num_frames": 15, "size": [48, 80], "max_tokens": 16}
    path = config(sources=shard(**samples), task=task, evaluate=True, uint8_images=uint8)
    long, short = preview(path)[0].all(".row")
    video, tokens = first_batch(path, uint8_images=True), first_batch(path)["prompt_mask"][1].sum()

    for row, frames, mask in zip((long, short), video["video"], video["video_mask"]):
        assert strips(row) == [[number_of(frame) for frame in frames.permute(1, 2, 3, 0)[::2]]]
        assert len(row.all("figure.padding")) == (~mask[::2]).sum()
    assert short.all("figure.padding")
    assert short.texts(".text") == ["a dog", "a dog"]
    assert f"{tokens} tokens · {16 - tokens} padding" in short.text


def test_a_preference_pair_shows_both_clips_and_their_extra_images(config, tokenizers):
    scores = json.dumps({"score": 4.5, "score_rejected": 2}).encode()
    sample = {"mp4": clip(4), "rejected.mp4": clip(4, first=50), "json": scores, "txt": b"a cat"}
    task = {"type": "video", "num_frames": 4, "size": [48, 80], "preference": True, "use_img_num": 2, "max_tokens": 8}
    page, _ = preview(config(sources=shard(a=sample), task=task, tokenizer=list(tokenizers.values()), evaluate=True))
    assert strips(page) == [[0, 1, 2, 3], [0, 3], [50, 51, 52, 53], [50, 53]]
    assert page.texts("h3")[::2] == ["chosen, score 4.5", "rejected, score 2"]
    assert len(page.all(".prompt")) == 2


def test_buckets_show_each_batch_at_its_own_size(config):
    samples = {"clip": {"mp4": clip(4), "txt": b"a cat"}, "image": orange_caption()}
    buckets = {"buckets": {"s": {1: [1.0, 1], 4: [1.0, 1]}}, "bucket_shapes": {"s": [[20, 30]]}}
    path = config(
        sources=shard(**samples), task={"type": "video", "cfg": 1, **buckets}, tokenizer=None, batch_size=None
    )
    page, _ = preview(path, "--batches", 6)
    shown = {row.texts(".key")[0]: np.shape(row.pictures()) for row in page.all(".row")}
    assert shown == {"clip": (4, 20, 30, 3), "image": (1, 20, 30, 3)}
    assert all("No caption" in row.text for row in page.all(".row"))


def test_features_are_shown_without_their_padding(config):
    samples = {
        "clip": pack(Features(torch.ones(4, 3, 2, 5).bfloat16(), torch.ones(2, 6), 8, {"text": "a cat", "width": 40})),
        "image": pack(Features(torch.full((4, 1, 4, 3), 2.0), torch.ones(7, 6), 8, {})),
    }
    page, result = preview(config(sources=shard(**samples), task="features", tokenizer=None, evaluate=True))
    first, second = page.all(".row")
    assert (np.shape(first.pictures()), np.shape(second.pictures())) == ((3, 2, 5, 3), (1, 4, 3, 3))
    assert all(text in first.text for text in ("(4, 3, 2, 5) · 2 text rows · 6 padding", "a cat", "width 40"))
    assert "mean 2, std 0" in second.text
    assert result["batches"][0]["fields"]["latent"] == {"type": "float32", "shape": [2, 4, 3, 4, 5], "range": [0, 2]}


class Classify(Task):
    def __init__(self, tokenizer, form="dict"):
        self.ids, self.form = torch.tensor(tokenizer("A cat")["input_ids"]), form

    def prepare(self, sample):
        if "txt" not in sample:
            return Skip(MARKUP, MARKUP)
        pixels = torch.from_numpy(np.array(sample.image())).permute(2, 0, 1)
        if self.form == "tuple":
            return pixels, sample.text()
        meta = {MARKUP: sample.text(), "weights": torch.tensor([torch.nan, *range(20)])}
        text = {"input_ids": self.ids, "labels": self.ids}
        return {"key": sample.key, "pixels": pixels, "label": 7, "meta": meta, **text}

    def collate(self, examples):
        return object() if self.form == "object" else super().collate(examples)


def own_task(**options):
    return {"type": f"{__name__}:Classify", **options}


def test_a_users_task_shows_what_its_fields_hold(config):
    path = config(sources=shard(a=orange_caption("one"), b=orange_caption("two")), task=own_task(), evaluate=True)
    page, result = preview(path)
    row = page.all(".row")[1]
    shown = dict(zip(row.texts("dt"), row.texts("dd")))
    assert (row.texts(".key"), shown["label"], shown[f"meta.{MARKUP}"[:40] + " … " + MARKUP[-40:]]) == (
        ["b"],
        "7",
        "two",
    )
    assert shown["meta.weights"] == "(21,) float32, 0 to 19, 1 not finite"
    assert shown["input_ids"] == "".join(row.texts("span.loss")) == "A cat"
    assert np.abs(row.pictures()[0] - np.array(ORANGE)).max() <= 3
    assert result["batches"][0]["fields"]["meta.weights"]["non_finite"] == 2


@pytest.mark.parametrize(("form", "fields", "rows"), [("tuple", ["[0]", "[1]"], 1), ("object", ["batch"], 0)])
def test_a_users_batch_may_have_any_form(config, form, fields, rows):
    page, result = preview(config(sources=shard(a=orange_caption()), task=own_task(form=form), evaluate=True))
    assert (list(result["batches"][0]["fields"]), len(page.all(".row"))) == (fields, rows)


def test_skips_and_failed_shards_are_listed_with_reason_shard_and_key(config):
    name = shard(bare={"png": chats.picture(9)}, broken={"jpg": b"no image", "txt": b"a"}, good=orange_caption())
    path = config(sources=[name, "gone.tar"], evaluate=True)
    page, _ = preview(path)
    listed = {each.texts(".reason")[0]: each.texts(".key") + each.texts(".shard") for each in page.all("details")}
    assert listed == {"no_caption": ["bare", name], "corrupt_image": ["broken", name], "missing": ["gone.tar"]}
    assert "skipped: 1 corrupt_image, 1 no_caption\n  failed shards: 1 missing" in run("preview", path).out


@pytest.fixture
def page_with_markup(config):
    """Markup in a caption, a key, a shard's name, the config's name, and a skip's reason."""

    def write(task):
        key, name = '<b onclick="x">\x1b\u202e', "<u>&lt;.tar"
        good = [(f"{key}.{suffix}", data) for suffix, data in orange_caption(MARKUP).items()]
        write_tar(name, [*good, (f"{key}\udcff.png", chats.picture(9))])
        run_json("preview", config(sources=name, task=task, evaluate=True).rename("<s>.yaml"))
        return Path("preview.html").absolute()

    return write


def check_that_markup_is_text(page):
    assert MARKUP in "".join(page.texts(".text"))
    assert page.texts(".key")[0] == '<b onclick="x">\\x1b\\u202e'
    assert page.texts(".key")[1].startswith('<b onclick="x">')
    assert (page.texts(".shard"), page.texts("h1")) == (["<u>&lt;.tar"], ["<s>.yaml"])
    assert not {"script", "b", "u", "s", "a", "link"} & {node.name for node in page.walk()}
    assert not [name for node in page.walk() for name in node.attributes if name.startswith(("on", "href", "style"))]
    assert [node.attributes["src"][:23] for node in page.all("img")] == ["data:image/jpeg;base64,"]


@pytest.mark.parametrize(
    "task", [{"type": "caption", "max_tokens": 200}, {"type": "video", "num_frames": 1, "size": 16}, own_task()]
)
def test_users_text_stays_text(page_with_markup, task):
    page = parse(page_with_markup(task).read_text("utf-8"))
    check_that_markup_is_text(page)
    [policy] = [node.attributes["content"] for node in page.all("meta") if "http-equiv" in node.attributes]
    assert policy.startswith("default-src 'none'; img-src data:; style-src 'sha256-")


@pytest.mark.browser
def test_chromium_sees_text_as_text_and_blocks_nothing(page_with_markup):
    result = chromium(page_with_markup({"type": "caption", "max_tokens": 200}), "--dump-dom", "--enable-logging=stderr")
    check_that_markup_is_text(parse(result.stdout))
    assert "CONSOLE" not in result.stderr


@pytest.mark.browser
@pytest.mark.parametrize(
    ("scheme", "paper", "loss"), [(1, (246, 245, 243), (211, 243, 228)), (0, (19, 21, 25), (23, 73, 58))]
)
def test_chromium_draws_pictures_and_loss_in_light_and_dark(config, scheme, paper, loss):
    preview(config(sources=shard(a=orange_caption()), evaluate=True))
    pixels = screenshot(Path("preview.html").absolute(), f"--blink-settings=preferredColorScheme={scheme}")
    assert tuple(pixels[2, 2]) == paper
    assert (np.abs(pixels - ORANGE).max(-1) < 5).sum() > 90 * 90
    assert (pixels == loss).all(-1).sum() > 1000


def test_options_choose_the_batches_rows_and_seed(config):
    page, result = preview(config(), "--batches", 3, "--rows", 2, "--seed", 5, "--output", "new/page.html")
    assert [len(batch.all(".row")) for batch in page.all(".batch")] == [2, 2, 2]
    assert (result["stats"]["delivered"], result["bytes"]) == (12, os.path.getsize("new/page.html"))
    assert page.texts(".key")[:2] == first_batch(config(), seed=5)["keys"][:2] != first_batch(config())["keys"][:2]


def test_another_tokenizer_gets_the_tokens_that_the_config_adds(config):
    chats.chat_tokenizer(markers=[]).save_pretrained("plain")
    path = config(tokenizer={"name": "./absent", "special_tokens": ["<|endofchunk|>", "<image>"]})
    assert preview(path, "--tokenizer", "plain")[0].texts("figcaption") == ["<image>"] * 8


@pytest.mark.parametrize("command", [["preview"], ["validate", "--deep", "--jobs", 1]], ids=lambda words: words[0])
def test_the_tokenizer_option_means_the_same_to_preview_and_validate(config, command):
    chats.chat_tokenizer(markers=[]).save_pretrained("plain")

    def outcome(tokenizer, *options):
        return run(*command, config(tokenizer=tokenizer, batches_per_epoch=2), *options)

    assert "Pass --tokenizer" in outcome(None).err
    for adds_no_tokens in (None, "./absent"):
        assert outcome(adds_no_tokens, "--tokenizer", "plain").status == 0
    lacking = {"name": "./absent", "special_tokens": ["<image>"], "pad_token": "<PAD>"}
    assert "has no <|endofchunk|> token" in outcome(lacking, "--tokenizer", "plain").err


def test_a_clusters_config_shows_rank_0_and_saves_no_state(config, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    path = config(lanes=16, state_dir="state", batches_per_epoch=1)
    page, _ = preview(path)
    assert sorted(os.listdir()) == ["config.yaml", "preview.html"]
    assert page.texts(".key") == first_batch(path, rank=0, world_size=4)["keys"]


def test_a_full_page_ends_early_and_says_so(config, monkeypatch):
    monkeypatch.setattr("flamingo_data.tools.preview.page.MOST_BYTES", 20_000)
    page, result = preview(config(packing={"max_tokens": 512, "block_rows": 1}), "--batches", 50)
    assert (result["cut_short"], len(result["batches"]), len(page.all(".notice"))) == (True, 1, 1)
    assert 20_000 < result["bytes"] < 36_000


def test_only_an_earlier_preview_is_replaced_unasked(config):
    path, other = config(), put(Path("preview.html"), "<!DOCTYPE html>\n<p>mine")
    assert "--overwrite" in refusal("preview", path)
    assert "--overwrite" in refusal("preview", path, "--output", path)
    assert other.read_text() == "<!DOCTYPE html>\n<p>mine"
    assert len(preview(path, "--overwrite")[0].all(".batch")) == 2
    assert len(preview(path, "--batches", 1)[0].all(".batch")) == 1


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, ["--output", ".", "--overwrite"], "must name a file"),
        ({}, ["--output", "s3://bucket/page.html"], "local file"),
        ({}, ["--output", "config.yaml/page.html"], "Cannot write"),
        ({}, ["--batches", 10**9], "at most 1,000"),
        ({"batchsize": 4}, [], "batch_size"),
        ({"tokenizer": None}, [], "needs a tokenizer"),
        ({"task": "mmc4"}, [], "no_json"),
    ],
)
def test_a_mistake_gets_a_message_and_no_page(config, keys, options, message):
    assert message in refusal("preview", config(**keys), *options)
    assert os.listdir() == ["config.yaml"]
