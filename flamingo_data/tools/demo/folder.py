"""Puts the demo's files into a folder, and replaces nothing."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Callable, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError
from flamingo_data.sources.sizes import SIZES_FILE
from flamingo_data.stores.locations import label_of, scheme_of
from flamingo_data.text.encoder import END_OF_CHUNK, IMAGE
from flamingo_data.tools.demo import samples, vlm
from flamingo_data.tools.writing.writer import RawSample, write_tar

_EOS, _PAD = "<|endoftext|>", "<PAD>"


class DemoPaths(NamedTuple):
    """The first two folders serve as `laion_shards` and `mmc4_shards`."""

    laion: str
    mmc4: str
    #: For `AutoTokenizer`.
    tokenizer: str
    #: For `AutoProcessor` and `AutoConfig`. It has no weights.
    vlm: str


def write_demo_data(folder: str | os.PathLike[str]) -> DemoPaths:
    """Write whatever is missing. The bytes are always the same, so several processes may do this at once."""
    if scheme_of(os.fspath(folder)) != "file":
        raise ConfigError(f"Cannot write to {label_of(os.fspath(folder))}. Choose a local folder.")
    root = Path(folder).expanduser()
    contents = {
        root / "laion": _shard_files(samples.captions),
        root / "mmc4": _shard_files(samples.documents),
        root / "tokenizer": _tokenizer_files(_EOS, [END_OF_CHUNK, IMAGE]),
        root / "vlm": _vlm_files(),
    }
    try:
        for subfolder, files in contents.items():
            _check_holds_only(subfolder, files)
        for subfolder, files in contents.items():
            subfolder.mkdir(parents=True, exist_ok=True)
            for name, data in files.items():
                if not (subfolder / name).exists():
                    with atomic_write(subfolder / name) as file:
                        file.write(data)
    except OSError as error:
        raise ConfigError(f"Cannot write to {root}: {error.strerror}. Choose another folder.") from None
    return DemoPaths(*map(str, contents))


def _check_holds_only(folder: Path, files: Mapping[str, bytes]) -> None:
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        data = files.get(path.name)
        is_ours = data and path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
        if not (is_ours or path.name.startswith(".")):
            raise ConfigError(
                f"{path} is not what the demo writes, and the demo replaces nothing. "
                f"Choose another folder, or delete {folder} if you no longer need it."
            )


def _shard_files(samples_of: Callable[[int], Iterable[RawSample]]) -> dict[str, bytes]:
    files, sizes = {}, {}
    for shard in range(samples.SHARDS):
        name, tar = f"{shard:05d}.tar", io.BytesIO()
        sizes[name] = write_tar(tar, samples_of(shard))
        files[name] = tar.getvalue()
    return {**files, SIZES_FILE: _json(sizes)}


def _vlm_files() -> dict[str, bytes]:
    files = _tokenizer_files(vlm.END_OF_TURN, vlm.TOKENS)
    settings = vlm.settings(json.loads(files["tokenizer.json"])["model"]["vocab"], _PAD)
    files.update({name: _json(each) for name, each in settings.items()})
    return {**files, "chat_template.jinja": vlm.CHAT_TEMPLATE.encode()}


def _tokenizer_files(eos: str, markers: Sequence[str]) -> dict[str, bytes]:
    """A byte-level BPE like GPT-2's. It encodes any text, and each of the demo's words is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[eos, _PAD, *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{phrase} {phrase}" for phrase in samples.phrases()], trainer)
    # What `save_pretrained` writes under transformers 5 does not load under transformers 4. This loads under both.
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": eos,
        "pad_token": _PAD,
        "additional_special_tokens": markers,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer.json": _json(json.loads(tokenizer.to_str())), "tokenizer_config.json": _json(settings)}


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
