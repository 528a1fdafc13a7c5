"""Draws a chain from a seed: its data, and legs between which the settings change."""

import copy
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.chains.data import FEWEST_WORDS, KINDS, MOST_WORDS, draw_source

#: How examples become rows. "split" is the text task with split documents, and "pieces" a task that splits its own.
STYLES = ("plain", "split", "packed", "buckets", "pieces")
STYLES_OF_A_RUN = [("plain", "packed", "buckets"), ("split", "text", "packed_text"), ("pieces",)]
SPLITTING = ("split", "pieces")
EPOCH_MODES = ("pass", "continue", "pass", "continue", "pass", "restart")


@dataclass
class Settings:
    style: str
    #: By the names of the sources in use, in their order.
    weights: dict
    #: Of every source, also one that is not in use.
    shards: dict
    #: The loader's keys that are passed as they are.
    keys: dict = field(default_factory=dict)
    row_length: int = MOST_WORDS
    block_rows: int = 1

    @property
    def in_use(self):
        return [name for name, weight in self.weights.items() if weight]


class Stint(NamedTuple):
    """One job, from loading a state to saving one."""

    skipped: int
    taken: int
    workers: int = 0
    #: Whether a rank gets only its own state, where the manual says that this will do.
    own_state: bool = False
    #: Whether the loop calls `set_epoch`, as frameworks do.
    sets_epochs: bool = False


class Leg(NamedTuple):
    changes: list
    settings: Settings
    stints: list
    #: Whether the changes are among those that need all ranks' states.
    needs_all_states: bool


class Chain(NamedTuple):
    sources: dict
    legs: list


def draw_chain(seed):
    """Kinds, epoch modes and styles take turns, so 330 seeds in a row have every combination."""
    rng, sources, words = random.Random(seed), {}, 0
    for name, kind in zip("abc", [[*KINDS][seed % len(KINDS)], *rng.choices([*KINDS], k=2)]):
        sources[name] = draw_source(name, kind, words, rng)
        words = sources[name].shards[-1][-1].stop
    shards = {name: list(range(rng.randint(1, 3))) for name in sources}
    now = Settings(STYLES[seed % len(STYLES)], dict.fromkeys("abc"[: rng.randint(1, 3)], 1), shards)
    now.keys.update(seed=seed, epoch_mode=EPOCH_MODES[seed % len(EPOCH_MODES)], world_size=1, batch_size=1)
    for change in _world_size, _batch_size, _lanes, _windows, _row_length, _block_rows, _weights, _epoch_length:
        change(now, sources, rng)

    legs, last_read = [], {}
    for number in range(rng.randint(3, 6)):
        before, now = now, copy.deepcopy(now)
        changes = rng.choices(_CHANGES, k=rng.choice([1, 1, 2, 4])) if number else []
        for change in changes:
            change(now, sources, rng)
        needs_all = (
            any(now.keys.get(key) != before.keys.get(key) for key in _DEALT_ANEW_BY)
            or any(last_read.get(name, now.shards[name]) != now.shards[name] for name in now.in_use)
            or (now.style == "buckets") != (before.style == "buckets")  # That changes the batch size.
        )
        last_read.update({name: now.shards[name] for name in now.in_use})
        legs.append(Leg([change.__name__[1:] for change in changes], now, _stints(now, sources, rng), needs_all))
    return Chain(sources, legs)


def _stints(settings, sources, rng):
    """Most legs end within a pass, some at once, and some several passes later."""
    documents = sum(len(sources[name].shards[shard]) for name in settings.in_use for shard in settings.shards[name])
    steps = documents / settings.keys["world_size"] / settings.keys["batch_size"]
    most = max(1, min(round(steps * rng.choice([0.05, 0.1, 0.2, 1])), 30))
    stints = []
    for _ in range(rng.randint(1, 3)):
        skipped, taken, workers = (
            rng.choice([0, 0, rng.randint(1, most)]),
            rng.randint(0, most),
            rng.choice([0] * 19 + [2]),
        )
        # After a skip, `set_epoch` would begin the epoch again.
        stints.append(Stint(skipped, taken, workers, rng.random() < 0.5, rng.random() < 0.5 and not skipped))
    return stints


def _add_shards(settings, sources, rng):
    """They may have been there before. A manifest gains rows at its end."""
    name = rng.choice([*settings.in_use * 3, *sources])
    shards = settings.shards[name]
    absent = [shard for shard in range(len(sources[name].shards)) if shard not in shards]
    if sources[name].kind == "manifest":
        shards += absent[:1]
    else:
        for shard in rng.sample(absent, min(len(absent), rng.randint(1, 2))):
            shards.insert(rng.choice([len(shards), rng.randint(0, len(shards))]), shard)


def _remove_shard(settings, sources, rng):
    name = rng.choice([*settings.in_use * 3, *sources])
    if len(settings.shards[name]) > 1 and sources[name].kind != "manifest":
        settings.shards[name].remove(rng.choice(settings.shards[name]))


def _add_source(settings, sources, rng):
    """A new one, or one that comes back, at any place in the list."""
    if absent := [name for name in sources if name not in settings.in_use]:
        weights = [*{**settings.weights, rng.choice(absent): 1}.items()]
        settings.weights = dict(rng.sample(weights, len(weights)))


def _remove_source(settings, sources, rng):
    if len(settings.in_use) > 1:
        name = rng.choice(settings.in_use)
        settings.weights[name] = 0
        if settings.keys["epoch_mode"] == "pass" or rng.random() < 0.5:
            del settings.weights[name]


def _weights(settings, sources, rng):
    if settings.keys["epoch_mode"] != "pass":
        settings.weights.update({name: rng.choice([1, 1, 3, 0.3, {2: 1, 20: 4}]) for name in settings.in_use})
        settings.keys["mix_by"] = "tokens" if settings.style != "buckets" and rng.random() < 0.3 else "samples"


def _epoch_length(settings, sources, rng):
    if settings.keys["epoch_mode"] != "pass":
        settings.keys["batches_per_epoch"] = rng.choice([1, 4, 11, 1000])


def _world_size(settings, sources, rng):
    settings.keys["world_size"] = rng.choice([1, 1, 2, 3])
    settings.keys.pop("lanes", None)


def _batch_size(settings, sources, rng):
    settings.keys["batch_size"] = rng.choice([1, 2, 2, 3, 4, 5])
    settings.keys.pop("lanes", None)


def _lanes(settings, sources, rng):
    fitting = [own for own in range(1, 5) if settings.keys["batch_size"] % own == 0]
    settings.keys["lanes"] = settings.keys["world_size"] * rng.choice(fitting)


def _windows(settings, sources, rng):
    settings.keys["window_samples"] = rng.choice([1, 3, 8, 5000])
    settings.keys["window_bytes"] = rng.choice([300, 5000, 2**26])
    settings.keys["shuffle"] = rng.choice(["blocks", "blocks", "blocks", "shards"])


def _row_length(settings, sources, rng):
    shortest = FEWEST_WORDS if settings.style in SPLITTING else MOST_WORDS + 1
    settings.row_length = shortest + rng.choice([0, 2, 5, 13, 30])


def _block_rows(settings, sources, rng):
    """Over endless passes, a large block would hold such small sources hundreds of times."""
    settings.block_rows = rng.choice([1, 2, 3, 64 if settings.keys["epoch_mode"] == "pass" else 4])


def _style(settings, sources, rng):
    """Packing, splitting or buckets are turned on or off."""
    settings.style = rng.choice(next(styles for styles in STYLES_OF_A_RUN if settings.style in styles))
    _row_length(settings, sources, rng)
    _weights(settings, sources, rng)


_DEALT_ANEW_BY = ("world_size", "batch_size", "lanes", "window_samples", "window_bytes", "shuffle")
_CHANGES = [
    *[_add_shards, _add_source, _remove_source, _row_length] * 2,
    *[_remove_shard, _weights, _epoch_length, _world_size, _batch_size, _lanes, _windows, _block_rows, _style],
]
