"""`serve --record`: the conversations that pass through the server, as a dataset."""

import hashlib
import json
import logging
import time
import uuid
from dataclasses import dataclass

from workbench.data.quality import secrets
from workbench.data.schemas.messages import text_of, untrained
from workbench.data.sources import library
from workbench.replies.parsing import Message, Tools

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 256  # conversations that may still go on


@dataclass(frozen=True)
class _Recorded:
    key: str  # names its file
    messages: list[Message]


class Recorder:
    """An agent sends its whole history with each request, so a request that continues a recorded conversation replaces
    it. Only replies that were written here are trained, each in one row. Headers never reach this class, and secrets
    are replaced before anything is written."""

    def __init__(self, dataset: str) -> None:
        library.check_name(dataset)
        self._dataset = dataset
        self._open: dict[str, _Recorded] = {}  # by the digest of their messages

    def add(self, asked: list[Message], tools: Tools, reply: Message, cut_off: bool) -> None:
        digests = _digests([*asked, reply], tools)
        earlier = next((self._open.pop(digest) for digest in reversed(digests[:-1]) if digest in self._open), None)
        known = earlier.messages if earlier else []  # with reasoning that the client may not have sent back
        messages = [*known, *untrained(asked[len(known) :]), *(untrained([reply]) if cut_off else [reply])]
        key = earlier.key if earlier else f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self._open[digests[-1]] = _Recorded(key, messages)
        if len(self._open) > _MOST_REMEMBERED:
            del self._open[next(iter(self._open))]
        if all(message.get("weight") == 0 for message in messages if message["role"] == "assistant"):
            return
        row, found = secrets.Scanner().redact({"messages": messages} | ({"tools": tools} if tools else {}))
        if found:
            log.info("Replaced in the recording: %s.", ", ".join(f"{kind} ({count})" for kind, count in found.items()))
        library.put_row(self._dataset, key, row, "recorded by the server")


def _digests(messages: list[Message], tools: Tools) -> list[str]:
    """Of each start of the conversation, without what clients change: ids, reasoning and white space at the ends."""
    digest, digests = hashlib.sha256(json.dumps(tools).encode()), []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        content = message["content"] if isinstance(message["content"], list) else text_of(message["content"]).strip()
        digest.update(json.dumps([message["role"], content, calls], sort_keys=True).encode())
        digests.append(digest.hexdigest())
    return digests
