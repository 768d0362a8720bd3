"""A thumb up or down on a reply in a chat, saved as a row for KTO."""

from workbench.data.sources.library import append_row
from workbench.errors import InputError
from workbench.inference.conversation import Reply, before_last_reply
from workbench.replies.parsing import Message, Tools

DEFAULT_DATASET = "ratings"


def save_rating(dataset: str, messages: list[Message], tools: Tools, reply: Reply, good: bool) -> None:
    """Add the conversation's last reply to a dataset, after what led to it and with its label."""
    prompt = before_last_reply(messages)
    if good and reply.finish != "stop":
        fix = "Retry with a higher limit on its tokens, or correct the reply."
        raise InputError("Chat", "this reply was cut off, and training on it would teach the model to stop there", fix)
    row = {"prompt": prompt, "completion": [messages[len(prompt)]], "label": good}
    append_row(dataset, row | {"tools": tools} if tools else row)
