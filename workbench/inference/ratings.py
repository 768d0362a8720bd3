"""A thumb up or down on a reply in a chat, saved as a row for KTO."""

from workbench.data.sources.library import append_row
from workbench.inference.conversation import before_last_reply
from workbench.replies.parsing import Message, Tools

DEFAULT_DATASET = "ratings"


def save_rating(dataset: str, messages: list[Message], tools: Tools, good: bool) -> None:
    """Add the conversation's last reply to a dataset, after what led to it and with its label."""
    prompt = before_last_reply(messages)
    row = {"prompt": prompt, "completion": [messages[len(prompt)]], "label": good}
    append_row(dataset, row | {"tools": tools} if tools else row)
