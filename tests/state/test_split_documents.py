"""What is left of a split document comes once, however the changed run cuts it.

Every word and every image of the data is unlike all others, so the batches themselves show what came. Run with the code
of an earlier release, this file records that release's states of the cases that have none.
"""

import functools
import json
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from flamingo_data import Loader, PackableTask
from flamingo_data.errors import StateError
from flamingo_data.task import Pieces
from tests.support.shards import b64, jpeg, large_jpeg, write_shards
from tests.support.vlms import needs_transformers_5, template

FIXTURES = Path(__file__).parents[1] / "fixtures"
#: Pieces are known by their numbers in the first, and by their parts in the second.
RECORDINGS = {name: FIXTURES / f"state-format-2-{name}.json" for name in ("numbered-pieces", "parts")}
PAGES, SENTENCES, MOST_WORDS = 8, 7, 10
WORDS = PAGES * SENTENCES * MOST_WORDS
KINDS = ["text", "openflamingo", "neva", "mmc4", "processor_text", "processor_interleaved", "processor_mmc4"]


@functools.cache
def tokenizer(words=WORDS):
    special = ["<e>", "<u>", "<p>", "<image>", "<|endofchunk|>"]
    vocabulary = [*(f"w{number}" for number in range(words)), *special]
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(vocabulary)}, "<u>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<e>", pad_token="<p>")
    made.add_special_tokens({"additional_special_tokens": special[3:]})
    return made


@functools.cache
def processor():
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, do_normalize=False
    )
    options = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return transformers.LlavaProcessor(images, tokenizer(), chat_template=template(), **options)


def words_of(page):
    """By sentence. The first page is short enough to stay whole in a long row."""
    firsts = ((page * SENTENCES + at) * MOST_WORDS for at in range(SENTENCES if page else 3))
    return [range(first, first + 4 + (page + at) % 6) for at, first in enumerate(firsts)]


def level(page, at):
    return 40 + 3 * (page * SENTENCES + at)


def is_broken(page, at):
    return (page % 3, at) == (1, 2)


def members(kind, page):
    texts = [" ".join(f"w{word}" for word in words) for words in words_of(page)]
    places = range(len(texts))
    if kind.endswith("text"):
        return {"txt": " ".join(texts)}
    images = [(large_jpeg if kind.endswith("mmc4") else jpeg)(level(page, at)) for at in places]
    images = [b"\xff\xd8" + bytes(len(image)) if is_broken(page, at) else image for at, image in enumerate(images)]
    if kind.endswith("mmc4"):
        matrix = [[(0.3 if at % 2 else 0.5) * (other == at) for other in places] for at in places]
        info = [{"image_base64": b64(image)} for image in images]
        return {"json": {"text_list": texts, "image_info": info, "similarity_matrix": matrix}}
    record = {
        "texts": [item for text in texts for item in (None, text)],
        "images": [item for at in places for item in (f"{at}.jpg", None)],
    }
    return {"json": record, **{f"{at}.jpg": image for at, image in enumerate(images)}}


def write_data(folder):
    for kind in KINDS:
        (folder / kind).mkdir()
    return {kind: write_shards(folder / kind, [PAGES], functools.partial(members, kind)) for kind in KINDS}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("documents"))


def loader_of(data, kind, tokens, images=6, options=(), **changes):
    name = kind.removeprefix("processor_")
    task = {"type": "interleaved", "format": name} if name in ("openflamingo", "neva") else {"type": name}
    if name != "text":
        task |= {"max_num_images" if name == "mmc4" else "max_images": images}
    if name == "mmc4":
        task |= {"single_image_drop_probability": 0}
    model = {"tokenizer": tokenizer(), "image_processor": {"size": 16, "mean": 0, "std": 1}}
    keys = {
        "sources": [{"name": "pages", "shards": data[kind]}],
        "task": {**task, "max_tokens": tokens, **dict(options)},
        "packing": {"split_documents": True, "block_rows": 64},
        **({"processor": processor()} if name != kind else model),
    }
    return Loader(**{**keys, "batch_size": 1, "epoch_mode": "pass", "on_change": "continue", "workers": 0, **changes})


def contents(batch):
    """Its words by number, and its images by their grey level, negated."""
    if "images" in batch:
        images = [image for row, count in zip(batch["images"], batch["num_images"]) for image in row[:count]]
    else:
        images = batch.get("pixel_values", ())
    levels = [-3 * round((float(image.mean()) * 255 - 40) / 3) - 40 for image in images]
    return [word for word in batch["input_ids"].flatten().tolist() if word < WORDS] + levels


def run(loader, state, steps=None):
    with loader:
        if state:
            loader.load_state_dict(json.loads(json.dumps([state])))
        return [contents(batch) for batch in islice(loader, steps)], loader.state_dict()


def assert_all_came_once(kind, batches, untrained=0):
    """An image that a cut leaves without any text is dropped and counted, as it is in any run."""
    words = [word for page in range(PAGES) for sentence in words_of(page) for word in sentence]
    places = [(page, at) for page in range(PAGES) for at in range(len(words_of(page))) if not kind.endswith("text")]
    wanted = Counter(words + [-level(*place) for place in places if not is_broken(*place)])
    seen = Counter(item for batch in batches for item in batch)
    lost = sorted(wanted - seen)
    assert not seen - wanted
    assert not [word for word in lost if word >= 0]
    assert len(lost) <= untrained


CHAINS = {
    "shorter": [{"tokens": 24}],
    "longer": [{"tokens": 200}],
    "fewer_images": [{"tokens": 40, "images": 1}],
    "again_and_again": [{"tokens": 31}, {"tokens": 24, "images": 2, "lanes": 2, "batch_size": 2}, {"tokens": 50}],
    "without_packing_between": [{"tokens": 24, "packing": False}, {"tokens": 23, "packing": False}, {"tokens": 22}],
    "without_splitting": [{"tokens": 40, "packing": {"block_rows": 3}}],
}


def first_stretch(data, kind):
    """It stops within a block that holds all documents."""
    batches, state = run(loader_of(data, kind, 40), None, 4)
    return {"batches": batches, "state": state}


@pytest.mark.parametrize("writer", ["this_release", *RECORDINGS])
@pytest.mark.parametrize(
    "chain",
    ["again_and_again", *(pytest.param(name, marks=pytest.mark.slow) for name in CHAINS if name != "again_and_again")],
)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=needs_transformers_5) if "processor" in kind else kind for kind in KINDS]
)
def test_no_word_or_image_is_lost_or_repeated(data, kind, chain, writer):
    saved = json.loads(RECORDINGS[writer].read_text())[kind] if writer in RECORDINGS else first_stretch(data, kind)
    batches, state, untrained = saved["batches"], saved["state"], 0
    for keys in CHAINS[chain]:
        more, state = run(loader := loader_of(data, kind, **keys), state, None if keys is CHAINS[chain][-1] else 2)
        batches, stats = batches + more, loader.stats()
        untrained += sum(stats[account].get("nothing_to_train", 0) for account in ("notes", "skipped"))
    assert_all_came_once(kind, batches, untrained)


@pytest.mark.parametrize("packing", [False, {"split_documents": True, "block_rows": 2}])
def test_a_resume_among_pieces_that_were_cut_again_is_exact(data, packing):
    state = first_stretch(data, "text")["state"]
    loader = functools.partial(loader_of, data, "text", 9, packing=packing)
    wanted, _ = run(loader(workers=2, processes=2, start_method="fork"), state, 12)
    for batch in wanted:
        [now], state = run(loader(), state, 1)
        assert now == batch


@needs_transformers_5
@pytest.mark.parametrize("writer", ["this_release", "numbered-pieces"])
def test_another_threshold_keeps_the_text_that_is_left(data, writer):
    kind = "processor_mmc4"
    saved = json.loads(RECORDINGS[writer].read_text())[kind] if writer in RECORDINGS else first_stretch(data, kind)
    after, _ = run(loader_of(data, kind, 30, options={"sim_threshold": 0.4}), saved["state"])
    seen = Counter(item for batch in saved["batches"] + after for item in batch)
    assert set(seen.values()) == {1}
    assert set(seen) >= {word for page in range(PAGES) for sentence in words_of(page) for word in sentence}
    assert {(-item - 40) // 3 % SENTENCES % 2 for batch in after for item in batch if item < 0} == {0}


@pytest.mark.parametrize("kind", ["openflamingo", "mmc4"])
def test_turning_splitting_off_is_a_change(data, kind):
    loader = loader_of(data, kind, 40, packing={"block_rows": 64}, on_change="raise")
    with pytest.raises(StateError, match="split_documents"):
        loader.load_state_dict(first_stretch(data, kind)["state"])


def test_pieces_that_another_tokenizer_cannot_find_are_counted(data):
    saved = first_stretch(data, "text")
    after, _ = run(loader := loader_of(data, "text", 40, tokenizer=tokenizer(WORDS + 1)), saved["state"])
    assert max(Counter(word for batch in saved["batches"] + after for word in batch).values()) == 1
    assert loader.stats()["skipped"]["piece_lost_in_change"] > 0


def test_what_shorter_rows_cut_off_a_waiting_example_is_counted(data):
    _, state = run(loader_of(data, "text", 200, packing=True), None, 1)
    after, _ = run(loader := loader_of(data, "text", 8, packing=True), state)
    assert loader.stats()["notes"]["truncated"] == len(after) > 0


class Words(PackableTask):
    """A user's task, which does not report its size, and names parts only if asked to."""

    def __init__(self, size, names_parts):
        self.size, self.names_parts = size, names_parts

    def prepare(self, sample):
        words = [int(word[1:]) for word in sample.text().split()]
        first, stop = sample.part or (0, len(words))
        bounds = [(start, min(start + self.size, stop)) for start in range(first, stop, self.size)]
        return Pieces((words[start:end] for start, end in bounds), bounds if self.names_parts else ())

    def cost(self, example):
        return len(example)

    def collate_packed(self, rows):
        return [word for row in rows for example in row for word in example]


@pytest.mark.parametrize(("size", "names_parts"), [(7, True), (12, False), (7, False)])
def test_a_users_pieces_are_found_again_or_counted(data, size, names_parts):
    def loader(size, tokens):
        packing = {"max_tokens": tokens, "block_rows": 64}
        return loader_of(data, "text", 0, task=Words(size, names_parts), packing=packing)

    before = list(islice(first := loader(12, 20), 4))
    (second := loader(size, 16)).load_state_dict(first.state_dict())
    batches = before + list(second)
    if names_parts or size == 12:
        assert_all_came_once("text", batches)
    else:
        assert max(Counter(word for batch in batches for word in batch).values()) == 1
        assert second.stats()["skipped"]["piece_lost_in_change"] > 0


if __name__ == "__main__":
    path = RECORDINGS["parts" if hasattr(Pieces(), "parts") else "numbered-pieces"]
    recorded = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        written = write_data(Path(folder))
        new = {kind: first_stretch(written, kind) for kind in KINDS if kind not in recorded}
    path.write_text(json.dumps({**recorded, **new}) + "\n")
