"""Chats with images, with videos and with neither, and the gradients that one process gets from each chat alone."""

from flamingo_data import Loader
from tests.support.clips import clip
from tests.support.vlms import IMAGE, VIDEO, members, message, pictures, processor_of, shard_of

SIZES = {"images": 4, "texts": 7, "videos": 2}


def turn_weights(source, number, weighted):
    """Of a chat's two answers."""
    return (0.25, 3) if weighted and number % 2 and source != "videos" else (1, 1)


def mixed_sources(folder, videos=True, weighted=False):
    """Answers differ much in length, so that a mean of means is far from the mean."""

    def chat(source, number, *media):
        first, second = turn_weights(source, number, weighted)
        return {
            "messages": [
                message("user", *media, f"What is {source} {number}?"),
                message("assistant", "A cat. " * (1 + number * 3 % 5), weight=first),
                message("user", "Sure?"),
                message("assistant", "Yes, it is." if number % 3 else "No", weight=second),
            ]
        }

    samples = {
        "images": [members(chat("images", n, IMAGE), pictures((40 + 16 * n, 40))) for n in range(SIZES["images"])],
        "texts": [members(chat("texts", n)) for n in range(SIZES["texts"])],
    }
    if videos:
        samples["videos"] = [{"json": chat("videos", n, VIDEO), "0.mp4": clip(10)} for n in range(SIZES["videos"])]
    return [{"name": name, "shards": shard_of(folder / name, *each)} for name, each in samples.items()]


def chat_loader(sources, family="qwen2", **keys):
    keys = {"batch_size": 2, "workers": 0, **keys}
    return Loader(sources=sources, task="conversation", processor=processor_of(family), **keys)
