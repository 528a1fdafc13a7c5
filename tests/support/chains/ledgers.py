"""What a run owes, kept with sets and counters of words. It knows nothing of blocks, lanes or states."""

from collections import Counter


def _some(words):
    return f"{len(words)} words, such as {sorted(words)[:12]}"


class Ledger:
    """A shard that is taken out of a source is forgotten, so it is a new one if it is listed again."""

    def __init__(self):
        #: How often each word has come.
        self.counts = Counter()
        #: For each source that was ever in use, its words as of then.
        self._words = {}
        self._in_use = set()

    def change(self, words):
        """`words` holds those of each source that is in use from now on."""
        for name, now in words.items():
            before = self._words.get(name, set())
            for word in before - now:
                self.counts.pop(word, None)
            self._words[name] = now
            self._changed(name, before & now, now - before)
        self._in_use = set().union(*words.values())

    def _changed(self, name, kept, added):
        pass

    def enter(self, example):
        assert self._in_use.issuperset(example.words), f"not in the data: {_some(set(example.words) - self._in_use)}"
        self.counts.update(example.words)


class WholePasses(Ledger):
    """An epoch has no word twice, and ends only when it has had all that are in the data by then."""

    def __init__(self):
        super().__init__()
        self.epoch = 0

    def reach(self, epoch):
        if epoch != self.epoch:
            assert epoch == self.epoch + 1
            lost = self._in_use - set(self.counts)
            assert not lost, f"epoch {self.epoch} lost {_some(lost)}"
            self.epoch, self.counts = epoch, Counter()

    def enter(self, example):
        super().enter(example)
        repeated = [word for word in example.words if self.counts[word] > 1]
        assert not repeated, f"epoch {self.epoch} repeats {_some(repeated)}"


class EndlessPasses(Ledger):
    """Passes overlap where there are several lanes, so a word's count says little at any one moment.

    But a single lane finishes one pass before it begins the next. Once a run is down to one, a moment comes at which
    the words that joined a source together have all come equally often. After a loss or a repeat, none does.
    """

    def __init__(self):
        super().__init__()
        #: For each source, the sets of words that joined it together.
        self._cohorts, self._draws = {}, set()

    def _changed(self, name, kept, added):
        cohorts = [*(cohort & kept for cohort in self._cohorts.get(name, ())), added]
        self._cohorts[name] = [cohort for cohort in cohorts if cohort]

    def reach(self, epoch):
        pass

    def enter(self, example):
        super().enter(example)
        if example.draw is not None:
            assert (example.words[0], example.draw) not in self._draws, f"{example} comes twice with the same draw"
            self._draws.add((example.words[0], example.draw))

    def settle(self, examples):
        """Follows a single lane until each source has had a word for each that it has, and has then been level."""
        source_of = {word: name for name, words in self._words.items() for word in words}
        unseen = {name: set(words) for name, words in self._words.items()}
        for example in examples:
            self.enter(example)
            for name in unseen.keys() & {source_of[word] for word in example.words}:
                unseen[name].difference_update(example.words)
                if not unseen[name] and all(map(self._is_level, self._cohorts[name])):
                    del unseen[name]
            if not unseen:
                return
        spreads = {
            name: [Counter(self.counts[word] for word in each) for each in self._cohorts[name]] for name in unseen
        }
        raise AssertionError(f"words were lost or repeated; by how often they came, they number {spreads}")

    def _is_level(self, words):
        count = self.counts[next(iter(words))]
        return all(self.counts[word] == count for word in words)


class RestartedPasses(EndlessPasses):
    """Each epoch is an endless stream of its own, which is cut short. Only the last one can be settled."""

    def __init__(self):
        super().__init__()
        self.epoch = 0

    def reach(self, epoch):
        if epoch != self.epoch:
            assert epoch == self.epoch + 1
            self.epoch, self.counts = epoch, Counter()
            self._cohorts = {name: [words] for name, words in self._words.items()}


LEDGERS = {"pass": WholePasses, "continue": EndlessPasses, "restart": RestartedPasses}
