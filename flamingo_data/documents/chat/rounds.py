"""`keep_turns`: drops single rounds of a chat by a list that lies beside them, such as FineVision's ratings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flamingo_data.curation.conditions import Condition
from flamingo_data.curation.fields import Field, SampleFields
from flamingo_data.curation.options import conditions_of
from flamingo_data.documents.document import SYSTEM, USER, Document, Media, Turn
from flamingo_data.documents.record import unpacked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sample import Sample


class RoundFilter:
    """A round is a question with all that follows it, up to the next question."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._conditions = conditions_of(settings, "keep_turns")
        #: The names of the fields and members that it reads, in lower case.
        self.names = {name.lower() for each in self._conditions for name in each.field.path or [each.field.member]}

    def options(self) -> dict[str, Any]:
        return {"keep_turns": {str(each.field): dict(each.tests) for each in self._conditions}}

    def apply(self, chat: Document, sample: Sample) -> Document:
        """The chat without the rounds that fail. Their images and videos go before the next question that is kept."""
        head, *rounds = _rounds(chat.turns)
        fields = SampleFields(sample.key, sample.stored_members(), sample.limits)
        dropped: set[int] = set()
        for condition in self._conditions:
            values = _values(condition, fields, len(rounds))
            dropped.update(number for number, value in enumerate(values) if condition.failed_test(value))
            if rounds and len(dropped) == len(rounds):
                raise Skip(f"keep_turns:{condition.field}", f"no round is left; it has {values!r:.60}")
        turns, waiting = head, list[Media]()
        for number, (question, *answers) in enumerate(rounds):
            if number in dropped:
                sample.note("round_dropped")
                waiting += [media for turn in (question, *answers) for media in turn.media]
                turns += [turn for turn in answers if turn.role == SYSTEM]
            else:
                turns += [question._replace(parts=[*waiting, *question.parts]), *answers]
                waiting = []
        return replace(chat, turns=turns)


def _rounds(turns: Sequence[Turn]) -> list[list[Turn]]:
    """What goes before the first question, and then each round."""
    rounds: list[list[Turn]] = [[]]
    for before, turn in zip([None, *turns], turns):
        if turn.role == USER and not (before and before.role == USER):
            rounds.append([])
        rounds[-1].append(turn)
    return rounds


def _values(condition: Condition, fields: SampleFields, rounds: int) -> list[Any]:
    """A bare name is a member's if the sample has one, and else that of a field of its JSON."""
    field = condition.field
    if (given := fields.get(field)) is None and not field.inner:
        given = fields.get(Field("json", (field.member,)))
    if given is None:
        if condition.failed_test(None):
            names = ", ".join(name for name in fields.names(set()) if name.count("[") < 2)
            raise Skip(f"missing:{field}", f"it has {names:.200}")
        return [None] * rounds
    if not isinstance(values := unpacked(given), list) or len(values) != rounds:
        detail = f"it is {values!r:.60}, and keep_turns needs a list with an entry for each of the {rounds} rounds"
        raise BadSample(f"wrong_type:{field}", detail)
    return values
