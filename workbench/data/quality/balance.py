"""How a dataset's labels, tools and kinds of reply are spread."""

from collections import Counter
from typing import Any

from workbench.data.images.parts import is_labelled_reply
from workbench.data.quality.labels import LabelCounts


class Balance:
    """Counts the trained replies of the rows that are added."""

    def __init__(self) -> None:
        self.replies = Counter(with_call=0, without_call=0, untrained=0)
        self.tools: Counter[str] = Counter()  # calls of each
        self._verdicts: Counter[str] = Counter()
        self._answers = LabelCounts()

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
        else:
            self._answers.add(trained[0] if len(trained) == 1 else "")

    @property
    def labels(self) -> Counter[str]:
        """The rows of each of KTO's labels, or of a classifier's. A label's spellings are listed apart, as trained."""
        return self._verdicts or (self._answers.spellings if self._answers.classes() else Counter())

    def summary(self) -> dict[str, Any]:
        return {
            "labels": dict(self.labels.most_common()),
            "short_answers": self._answers.possible,
            "tools": dict(self.tools.most_common()),
            "replies": dict(self.replies),
        }
