"""The one task on documents. It pairs a reader with a format, and cuts, counts and goes on without a broken image."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from flamingo_data.descriptions import FieldUse, Row
from flamingo_data.documents.document import CAPTION, CHAT, PAGE, TEXT, Content, Document
from flamingo_data.documents.reader import Reader
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.formats.format import UNBOUNDED, Budget, Cutting, Draft, Format
from flamingo_data.task import ExampleSize, PackableTask, Part, Pieces, Planned, Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.planning import planned, prepared_again
from flamingo_data.tasks.recipes import reader_of, recipe_of
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.weights import without_weights

# Each broken image costs a new layout of the whole document.
_MOST_BROKEN_IMAGES = 100
_BOUNDS = {"max_tokens": "tokens", "max_images": "images", "max_num_images": "images", "max_patches": "patches"}
# However often these happen to a sample, they count once.
_NOTED_ONCE = {"marker_removed"}


class DocumentTask(PackableTask):
    accounts_for_fields = has_weighted_labels = True
    #: In place of the one that the task's type names.
    reader_class: type[Reader] | None = None
    _plans = False

    def __init__(self, context: TaskContext, name: str, format_class: type[Format], options: Any) -> None:
        """`name` is the task's type, and `options` are of `recipes.options_model`."""
        self.reader, recipe = (self.reader_class or reader_of(name))(options), recipe_of(name, format_class)
        kind, bound = self.reader.kind, self.reader.max_images
        self.format = format_class(context, kind, options, getattr(options, bound) if isinstance(bound, str) else bound)
        self.reader.takes_videos, self.reader.is_strict = self.format.takes_videos, self.accounts_for_fields
        self.batcher = self.format.batcher(recipe.fixed_tokens, recipe.fixed_images, recipe.frame_axis)
        self.transform = getattr(self.format, "transform", None)
        self.example_budget = self.format.budget
        self.flip_probability: float = getattr(options, "flip_probability", 0.0)
        self.splits = context.split_documents and kind in (TEXT, PAGE)
        self.samples_per_job = 8 if self.transform and name != "interleaved" else 4
        self._options = self._stored_options(name, options, recipe.not_in_states)

    def prepare(self, sample: Sample) -> Any:
        return self.write(self.reader.read(sample), sample)

    def write(self, content: Content, sample: Sample) -> Any:
        """The example, or the `Pieces`, of what a reader has returned."""
        splits = self.splits or bool(sample.part)
        document, drafts, examples, notes = self._without_broken_images(content, sample, splits)
        if sample.part:  # It lies in the document as that is without its broken images, which are known only now.
            drafts = self._trained(self._cut(document, sample, splits, sample.part, notes := []), notes)
            examples = [draft.finish() for draft in drafts]
        sample.notes += [note for note in notes if note not in _NOTED_ONCE] + sorted(_NOTED_ONCE.intersection(notes))
        return Pieces(examples, [draft.part for draft in drafts if draft.part]) if splits else examples[0]

    def _without_broken_images(
        self, content: Content, sample: Sample, splits: bool
    ) -> tuple[Document, list[Draft], list[Any], list[str]]:
        """Settles the text, and only then decodes. If an image proves broken, it starts again without that one."""
        notes: list[str] = []
        for _ in range(_MOST_BROKEN_IMAGES + 1):
            broken = {media: media.error for media in content.media if media.error}
            try:
                document = content.select(None if splits else self.example_budget.images, broken)
                drafts = self._cut(document, sample, splits, None, notes := [*document.notes])
                trained = [draft for draft in drafts if draft.trains()]
                images = sum(len(draft.media) for draft in trained or drafts)
                content.check(images, bool(trained))
                if broken and not images:
                    raise Skip("too_few_images")
                if len(trained) < len(drafts) or not drafts:
                    drafts = self._trained(drafts, notes)
                examples = self._planned(drafts, sample) or [draft.finish() for draft in drafts]
                return document, drafts, examples, notes + [error.reason for error in broken.values()]
            except Skip as skip:
                if skip.reason == "single_image_dropped":  # That is chance, and says nothing against the document.
                    sample.notes += notes
                    raise
                errors = [media.error for media in content.media if media.error]
                cause = errors[0] if errors else skip  # Broken images, and not the filter after them, have lost it.
                if len(errors) == len(broken):
                    break
        raise cause from None

    def planning(self) -> DocumentTask:
        """A subclass that has one of these steps of its own may want the pixels there."""
        task, steps = copy.copy(self), ("prepare", "write", "cost")
        task._plans = all(getattr(type(self), step) is getattr(DocumentTask, step) for step in steps)
        return task

    def _planned(self, drafts: list[Draft], sample: Sample) -> list[Planned]:
        """Nothing for a document in several pieces, since where those lie depends on which of its images are broken."""
        draft, is_whole = drafts[0], len(drafts) == 1 and not sample.part
        if not (self._plans and is_whole and draft.outline and draft.media and self.format.defers(draft.media)):
            return []
        outline = draft.outline()
        return [planned(outline, self.cost(outline), draft.media, sample if self.reader.kind == PAGE else None)]

    def finish_planned(self, planned: Planned) -> Any:
        outline, media, page = planned.plan
        try:
            return self.format.load(outline, media)
        except BadSample:
            if page is None:
                raise
        task = copy.copy(self)
        task.example_budget, task.splits = Budget(*planned.cost), False
        return prepared_again(page, task.prepare)

    def _cut(
        self, document: Document, sample: Sample, splits: bool, part: Part | None, notes: list[str]
    ) -> list[Draft]:
        for media in document.media if self.flip_probability else ():
            media.flip = sample.chance(self.flip_probability, "flip", media.number)
        cutting = Cutting(sample.key, self.example_budget, splits, part, notes.append)
        drafts = list(islice(self._drafts(document, cutting), None if splits else 1))
        if drafts and drafts[-1].leaves_rest:
            notes.append("truncated")
        return drafts

    def _drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        return self.format.drafts(document, cutting)

    def _trained(self, drafts: list[Draft], notes: list[str]) -> list[Draft]:
        trained = [draft for draft in drafts if draft.trains() or not self.reader.is_strict]
        if not trained:
            what = "no answer begins" if self.reader.kind == CHAT else "no trained text is left"
            raise Skip("nothing_to_train", f"{what} within max_tokens and the bounds on images")
        notes += ["nothing_to_train"] * (len(drafts) - len(trained))
        return trained

    def cutting_as(self, options: Mapping[str, Any]) -> DocumentTask | None:
        known = {*_BOUNDS, *self.reader.options(), *self.format.options_apart_from_cuts, "flip_probability", "splits"}
        if options.keys() - known:
            return None
        task = copy.copy(self)
        bounds = {
            _BOUNDS[name]: UNBOUNDED if most is None else most for name, most in options.items() if name in _BOUNDS
        }
        task.example_budget = self.example_budget._replace(**bounds)
        could_split = self.format.cuts_off_at_a_piece and self.reader.kind not in (CAPTION, CHAT)
        task.splits = options.get("splits", self.splits or could_split)
        task.reader = copy.copy(self.reader)
        vars(task.reader).update({name: options[name] for name in options.keys() & self.reader.options()})
        return task

    def options(self) -> dict[str, Any]:
        return dict(self._options)

    def _stored_options(self, name: str, options: Any, not_in_states: Sequence[str]) -> dict[str, Any]:
        of_format, given = self.format.options(), dict(options)
        shared = ("format", *(() if "max_tokens" in of_format else _BOUNDS))
        stored = {"type": name, **{key: given[key] for key in shared if key in given}}
        if "flip_probability" in given or "max_tokens" in of_format:
            stored["flip_probability"] = self.flip_probability
        stored.update({"splits": self.splits, **self.reader.options(), **of_format})
        changed = {key for key, field in type(options).model_fields.items() if given[key] != field.default}
        return {key: value for key, value in stored.items() if key not in not_in_states or key in changed}

    def field_use(self, sample: Sample) -> FieldUse:
        return self.reader.field_use(sample)

    def advice(self, skipped: Mapping[str, int]) -> str:
        return self.format.advice(skipped) or self.reader.advice(skipped)

    def threshold_variants(self) -> dict[float, Task]:
        variants: dict[float, Task] = {}
        shared = self.format.decoding_once()
        for threshold, reader in self.reader.threshold_variants().items():
            variants[threshold] = task = copy.copy(self)
            task.reader, task.format = reader, shared
        return variants

    # Rows and batches are the batcher's.

    def collate(self, examples: list[Any]) -> Any:
        return self.batcher.collate(examples)

    def collate_packed(self, rows: list[list[Any]]) -> Any:
        return self.batcher.collate_packed(rows)

    def cost(self, example: Any) -> tuple[int, ...]:
        return example.cost if isinstance(example, Planned) else self.batcher.cost(example)

    def trained_tokens(self, example: Any) -> int:
        """For validation. Nothing predicts a first token, so its label does not count."""
        return int(np.count_nonzero(np.asarray(example.labels[1:]) != IGNORED))

    def example_size(self, example: Any) -> ExampleSize | None:
        return ExampleSize(len(example.ids), len(example.images), getattr(example, "weights", ()))

    def budget(self) -> Any:
        return self.batcher.budget()

    def block_budget(self, rows: int) -> Any:
        return self.batcher.block_budget(rows)

    def packing_options(self) -> list[Any]:
        return self.batcher.packing_options()

    def describe(self, batch: Any) -> list[Row] | None:
        # A subclass may make batches of another form.
        return self.batcher.describe(without_weights(batch)) if type(self).collate is DocumentTask.collate else None

    def image_tokens(self, example: Any) -> Sequence[int]:
        return self.batcher.image_tokens(example)

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> DocumentTask:
        packer = copy.copy(self)
        packer.batcher = self.batcher.with_rows_of(max_tokens, max_images)
        return packer

    def with_stand_ins(self, tasks: Sequence[Task], kinds: Collection[str]) -> Task:
        formats = dict.fromkeys(task.format for task in tasks if isinstance(task, DocumentTask))
        made = [format_.stand_ins(kinds) for format_ in formats if format_.budget.images]
        if not (stand_ins := {kind: example for each in made for kind, example in each.items()}):
            return self
        collator = copy.copy(self)
        collator.batcher = self.batcher.with_stand_ins(stand_ins)
        return collator

    def lacking(self, examples: Sequence[Any]) -> Sequence[str]:
        return self.batcher.lacking(examples)

    def mixed_with(self, others: Sequence[Task]) -> Task:
        super().mixed_with(others)
        batchers = [task.batcher for task in others if isinstance(task, DocumentTask)]
        if any(type(batcher) is not type(self.batcher) for batcher in batchers):
            raise ConfigError("The sources' formats make different kinds of batch. Give each a loader of its own.")
        widest = copy.copy(self)
        widest.batcher = self.batcher.mixed_with(batchers)
        return widest
