"""Conversations as HTML. What a person or a model wrote is only ever text in it."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from tabs.components import views
from workbench.data.schemas.messages import text_of
from workbench.inference.conversation import Reply
from workbench.inference.dialogue import Answer, Attachment, Dialogue, Turn
from workbench.paths import ASSETS
from workbench.replies.parsing import split_reasoning
from workbench.units import counted

STYLE = (ASSETS / "page" / "replies.css").read_text(encoding="utf-8")
_EMPTY = "Ask something. The tuned model and its base answer side by side, and both go on from the tuned reply."


def transcript(dialogue: Dialogue) -> str:
    """Laid out from the bottom, so that it follows a growing reply unless the reader has scrolled up."""
    turns = list(dialogue.turns)
    latest = next((turn for turn in reversed(turns) if turn.answer), None)
    shown = "".join(_turn(turn, turn is latest, dialogue.busy and turn is turns[-1]) for turn in turns)
    if loading := dialogue.loading:
        shown += views.progress(loading.task, loading.done, loading.total)
    region = 'class="transcript" role="region" aria-label="Conversation" tabindex="0"'
    return f"<div {region}><div>{shown or views.empty(_EMPTY)}</div></div>"


def side_by_side(*cards: str) -> str:
    return f'<div class="replies">{"".join(cards)}</div>'


def asked(by: str, text: str, attached: Sequence[Attachment] = ()) -> str:
    body = f'<div class="by">{escape(by)}</div>{images(attached)}{_words(text)}'
    return side_by_side(f'<div class="said asked">{body}</div>')


def images(attached: Sequence[Attachment]) -> str:
    shown = (f'<img src="{escape(image.thumbnail)}" alt="{escape(Path(image.file).name)}">' for image in attached)
    return f'<div class="images">{"".join(shown)}</div>' if attached else ""


def card(by: str, text: str, about: str = "", kind: str = "", name: str = "", thinking: bool = False) -> str:
    """A reply under its author. Its reasoning is folded; all other tags stay visible."""
    reasoning, rest = split_reasoning(text)
    folded = ""
    if reasoning.strip():
        unfolded = " open" if thinking and not rest.strip() else ""
        folded = f"<details{unfolded}><summary>Reasoning</summary>{_words(reasoning)}</details>"
    identity = f' id="{name}"' if name else ""
    body = f'<div class="by">{escape(by)}</div>{folded}{_words(rest)}<div class="about">{escape(about)}</div>'
    return f'<div class="said {kind}"{identity}>{body}</div>'


def _words(text: str) -> str:
    return f'<div class="words" dir="auto">{escape(text.strip())}</div>'


def _turn(turn: Turn, latest: bool, writing: bool) -> str:
    def answer(given: Answer, kind: str, by: str) -> str:
        about = _about(given.reply, writing)
        return card(by, given.reply.text, about, kind, f"chat-{kind}" if latest else "", not given.reply.finish)

    if not turn.answer:
        by = "You" if turn.message["role"] == "user" else f"Result of {turn.message['name']}"
        return asked(by, text_of(turn.message["content"]), turn.images)
    if not turn.base:
        return side_by_side(answer(turn.answer, "tuned", turn.answer.by))
    return side_by_side(
        answer(turn.answer, "tuned", f"Tuned · {turn.answer.by}"), answer(turn.base, "base", f"Base · {turn.base.by}")
    )


def _about(reply: Reply, writing: bool) -> str:
    facts = [counted(reply.tokens, "token")] if reply.tokens else []
    if reply.tokens > 1 and reply.seconds:
        facts.append(f"{(reply.tokens - 1) / reply.seconds:.0f} a second")
    if reply.finish != "stop":
        facts.append("cut off at the limit" if reply.finish else "…" if writing else "stopped")
    return " · ".join(facts)
