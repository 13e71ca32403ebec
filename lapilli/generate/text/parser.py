"""`AnswerParser`: splits an answer into reasoning, text and tool calls while it is written."""

from collections.abc import Collection
from dataclasses import dataclass

from lapilli.generate.text.answer import Answer, AnswerRules
from lapilli.generate.text.formats import Format
from lapilli.generate.text.reader import Reader


@dataclass(frozen=True)
class AnswerFormat:
    """How to parse the answers to one request. `special` names the markers that have no text."""

    format: Format
    rules: AnswerRules
    special: Collection[str] = ()


class AnswerParser:
    """The parser of one answer. What it finds collects in `answer`."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.answer = Answer(answer_format.rules)
        self._reader = Reader(answer_format.special)
        self._reading = answer_format.format.read(self._reader, self.answer)

    def feed(self, text: str, *, is_special: bool = False) -> None:
        """Take more text, or the name of a special token."""
        self._reader.append(text, is_special=is_special)
        next(self._reading, None)

    def finish(self, *, is_cut: bool, is_stopped: bool = False) -> None:
        """End the answer. If it was cut short, a call or a marker that has begun is dropped.

        After a stop string, a call that lacks only its closer still counts.
        """
        if not is_cut:
            self._reader.ended, self._reader.is_stopped = True, is_stopped
            next(self._reading, None)
        self._reading.close()
        self.answer.end()
