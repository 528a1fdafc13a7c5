"""Chats with images, with videos and with neither, and the gradients that one process gets from each chat alone."""

import torch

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
        samples["videos"] = [
            {"json": chat("videos", n, VIDEO), "0.mp4": clip(4, 32, 32)} for n in range(SIZES["videos"])
        ]
    return [{"name": name, "shards": shard_of(folder / name, *each)} for name, each in samples.items()]


def chat_loader(sources, family="qwen2", **keys):
    keys = {"task": "conversation", "batch_size": 2, "workers": 0, **keys}
    return Loader(sources=sources, processor=processor_of(family), **keys)


def gradient_of(model):
    """As one vector, also of a sharded model. It then clears them."""
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = [torch.zeros(each.shape) if each.grad is None else each.grad for each in trained]
    vector = torch.cat([(each.full_tensor() if hasattr(each, "full_tensor") else each).flatten() for each in gradients])
    model.zero_grad()
    return vector


def real_examples(batch):
    info = batch.info
    entries = zip(info.sources, info.keys, info.spans)
    return [(source, int(key)) for source, key, span in entries if not info.filler[span.row]]


class Reference:
    """Gives `model` each chat alone, with no stand-in and no weight, and adds up what a step should make of them."""

    def __init__(self, model, plain_sources):
        #: For each chat and each of its answers: the number of tokens, and the sums of their losses and gradients.
        self.answers = {}
        for batch in chat_loader(plain_sources, batch_size=1, evaluate=True, rank=0, world_size=1, stand_ins=[]):
            labels = batch.pop("labels")[0, 1:]
            losses = torch.nn.functional.cross_entropy(model(**batch).logits[0, :-1], labels, reduction="none")
            trained = labels != -100
            answer = (trained & ~trained.roll(1)).cumsum(0) * trained
            [example] = real_examples(batch)
            self.answers[example] = []
            for tokens in (answer == 1, answer == 2):
                (loss := losses[tokens].sum()).backward(retain_graph=True)
                self.answers[example].append((int(tokens.sum()), loss.item(), gradient_of(model)))

    def step(self, examples, weighting="token", weighted=False):
        """The loss and the gradient."""
        total = loss = gradient = 0
        for example in examples:
            n = sum(count for count, _, _ in self.answers[example])
            factor = {"token": 1, "sample": 1 / n, "sqrt": 1 / n**0.5}[weighting]
            for turn, (count, losses, gradients) in zip(turn_weights(*example, weighted), self.answers[example]):
                weight = factor * turn
                total, loss, gradient = total + weight * count, loss + weight * losses, gradient + weight * gradients
        return loss / total, gradient / total

    def check(self, steps, weighting="token", weighted=False):
        """`steps` are a whole pass's, each as its examples and its gradient."""
        assert sorted(example for examples, _ in steps for example in examples) == sorted(self.answers)
        for examples, gradient in steps:
            _, expected = self.step(examples, weighting, weighted)
            torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())
