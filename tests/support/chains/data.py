"""Sources of every kind, whose documents are runs of words that no other document has."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.shards import jpeg, tar_bytes

#: Each kind's suffix, and where its shards are found.
KINDS = {
    "tar": ("tar", "{folder}"),
    "gzip": ("tar.gz", "{folder}"),
    "pipe": ("tar", "pipe:cat {folder}"),
    "http": ("tar", "{url}"),
    "jsonl": ("jsonl", "{folder}"),
    "jsonl_gzip": ("jsonl.gz", "{folder}"),
    "json": ("json", "{folder}"),
    "parquet": ("parquet", "{folder}"),
    "parquet_http": ("parquet", "{url}"),
    "manifest": ("", ""),
    "energon": ("tar", ""),
}
FEWEST_WORDS, MOST_WORDS = 3, 40
_ENERGON = {
    "sample_type": {"__module__": "megatron.energon", "__class__": "CaptioningSample"},
    "field_map": {"image": "jpg", "caption": "txt"},
}


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    #: All that it will ever have, as documents, which are ranges of words. An empty document is skipped.
    #: A manifest's shards are the runs of rows that are added together.
    shards: list
    rows_per_group: int
    #: Whether a sizes.json lies beside the shards. Whole passes then go by it, and cut remote shards otherwise.
    has_sizes: bool

    def words(self, shards):
        return {word for shard in shards for document in self.shards[shard] for word in document}

    def write(self, root):
        folder = Path(root, self.name)
        folder.mkdir()
        if self.kind == "manifest":
            (folder / "0.jpg").write_bytes(jpeg())
            return
        for number, documents in enumerate(self.shards):
            (folder / self._file(number)).write_bytes(self._encoded(number, [*map(_text, documents)]))
        if self.has_sizes:
            sizes = {self._file(number): len(documents) for number, documents in enumerate(self.shards)}
            (folder / "sizes.json").write_text(json.dumps(sizes))
        if self.kind == "energon":
            (folder / ".nv-meta").mkdir()
            (folder / ".nv-meta/dataset.yaml").write_text(json.dumps(_ENERGON))

    def config(self, shards, root, url):
        """The keys that make it a source of just these shards. A manifest or a split file is rewritten for that."""
        folder = Path(root, self.name)
        if self.kind == "manifest":
            rows = (f"0.jpg,{_text(document)}\n" for shard in shards for document in self.shards[shard])
            (folder / "rows.csv").write_text("path,caption\n" + "".join(rows))
            return {
                "manifest": str(folder / "rows.csv"),
                "rows_per_shard": self.rows_per_group,
                "ignore": ["file", "jpg"],
            }
        files = [*map(self._file, shards)]
        if self.kind == "energon":
            (folder / ".nv-meta/split.yaml").write_text(json.dumps({"split_parts": {"train": files}}))
            return {"energon": str(folder), "ignore": ["jpg"]}
        return {"shards": [f"{KINDS[self.kind][1].format(folder=root, url=url)}/{self.name}/{file}" for file in files]}

    def _file(self, shard):
        return f"{shard:02}.{KINDS[self.kind][0]}"

    def _encoded(self, shard, texts):
        suffix, rows = KINDS[self.kind][0], [{"key": f"{shard}_{n}", "text": text} for n, text in enumerate(texts)]
        if suffix == "parquet":
            out = pa.BufferOutputStream()
            pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=self.rows_per_group)
            return out.getvalue().to_pybytes()
        if suffix == "json":
            data = json.dumps(rows, indent=shard % 2 or None).encode()
        elif suffix.startswith("jsonl"):
            data = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        else:
            image = [("jpg", jpeg())] * (self.kind == "energon")
            data = tar_bytes((f"{row['key']}.{end}", it) for row in rows for end, it in [*image, ("txt", row["text"])])
        return gzip.compress(data) if suffix.endswith(".gz") else data


def draw_source(name, kind, first_word, rng):
    """Five shards of uneven sizes, each with a usable document."""
    # Every visit to a shard of these kinds is a command or a request, so tiny ones would be slow.
    is_remote = KINDS[kind][1].startswith(("pipe", "{url}"))
    fewest, most = (10, 30) if is_remote else (0, rng.choice([3, 12, 12, 40]))
    skipped, shards = rng.choice([0, 0, 0.2]), []
    for _ in range(5):
        lengths = [_length(rng)]
        lengths += [0 if rng.random() < skipped else _length(rng) for _ in range(rng.randrange(fewest, most))]
        rng.shuffle(lengths)
        shards.append([range(first_word, first_word := first_word + length) for length in lengths])
    return Source(name, kind, shards, rng.choice([2, 7, 256]), rng.random() < 0.5)


def _length(rng):
    return rng.randint(FEWEST_WORDS, rng.choice([6, 6, MOST_WORDS]))


def _text(document):
    return " ".join(f"w{word}" for word in document)
