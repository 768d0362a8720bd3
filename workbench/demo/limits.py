"""All that a visitor of the demo can use."""

from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = ("pirate-chat", "short-answers", "tool-calls")


@dataclass(frozen=True)
class Limits:
    """docs/sharing.md lists these."""

    upload_bytes: int = 2**20
    steps: int = 30
    max_length: int = 512
    training_seconds: float = 180  # then the run stops and saves
    job_seconds: float = 420  # then the subprocess is ended, whatever it does
    queue: int = 24  # in each line
    visitors: int = 100
    lifetime_seconds: float = 3600  # from a visitor's last action
    message_characters: int = 500
    reply_tokens: int = 64
    replies: int = 8  # in one conversation
