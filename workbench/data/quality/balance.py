"""How a dataset's labels, tools and kinds of reply are spread."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from workbench.data.images.parts import is_labelled_reply

_LONGEST_LABEL = 80  # characters
_MOST_LABELS = 1000


class Balance:
    """Counts the trained replies of the rows that are added."""

    def __init__(self) -> None:
        self.replies = Counter(with_call=0, without_call=0, untrained=0)
        self.tools: Counter[str] = Counter()  # calls of each
        self._verdicts: Counter[str] = Counter()
        self._answers: Counter[str] | None = Counter()  # until a row shows that they are no classes

    def add(self, content: dict[str, Any]) -> None:
        key = "completion" if is_labelled_reply(content) else "chosen" if "chosen" in content else "messages"
        replies = [message for message in content.get(key, ()) if message["role"] == "assistant"]
        trained = [reply for reply in replies if reply.get("weight", 1) != 0]
        self.replies["untrained"] += len(replies) - len(trained)
        for reply in trained:
            self.replies["with_call" if reply.get("tool_calls") else "without_call"] += 1
            self.tools.update(call["function"]["name"] for call in reply.get("tool_calls", ()))
        if key == "completion":
            self._verdicts["true" if content["label"] else "false"] += 1
        elif self._answers is not None:
            answer = trained[0]["content"].strip() if len(trained) == 1 and "tool_calls" not in trained[0] else ""
            self._answers[answer] += 1
            if not 0 < len(answer) <= _LONGEST_LABEL or "\n" in answer or len(self._answers) > _MOST_LABELS:
                self._answers = None

    @property
    def labels(self) -> Counter[str] | None:
        """KTO's labels, or a classifier's: one short reply in each row, and at least two rows for each on average."""
        answers = self._answers
        return self._verdicts or (answers if answers and 2 * len(answers) <= answers.total() else None)

    def summary(self) -> dict[str, Any]:
        labels = dict((self.labels or Counter()).most_common())
        return {"labels": labels, "tools": dict(self.tools.most_common()), "replies": dict(self.replies)}


def class_labels(contents: Iterable[dict[str, Any]]) -> Counter[str] | None:
    """How many rows each label has, if these are a classifier's rows."""
    balance = Balance()
    for content in contents:
        balance.add(content)
    return balance.labels
