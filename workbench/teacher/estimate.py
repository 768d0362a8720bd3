"""What a job would send, and where, worked out before the teacher is asked anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from workbench.inference.transcript import transcript
from workbench.teacher import destination
from workbench.teacher.request import TeacherRequest
from workbench.units import counted

_SHOWN = 3


@dataclass(frozen=True)
class Estimate:
    job: str
    destination: str | None  # the host, if anything leaves this machine
    requests: int  # at most
    prompt_tokens: int
    reply_tokens: int
    first_prompts: list[str]

    @classmethod
    def of(cls, job: str, teacher: str, requests: Sequence[TeacherRequest], reply_tokens: int) -> Self:
        """`reply_tokens` is a guess at the length of one reply."""
        tokens = sum(request.estimated_tokens for request in requests)
        prompts = [transcript(request.messages) for request in requests[:_SHOWN]]
        return cls(job, destination(teacher), len(requests), tokens, len(requests) * reply_tokens, prompts)

    def __str__(self) -> str:
        tokens = f"about {self.prompt_tokens:,} tokens in and {self.reply_tokens:,} out"
        where = f"Your data is sent to {self.destination}." if self.destination else "The model is on this machine."
        return f"{self.job} takes up to {counted(self.requests, 'request')}, with {tokens}. {where}"
