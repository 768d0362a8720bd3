"""What a queued job may use: the same as whoever queued it, and not what the dispatcher happens to have.

One dispatcher serves the owner's commands and a shared app's visitors alike, and either may have started it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from workbench.models import model_code

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE")
_NO_LOGIN = "HF_HUB_DISABLE_IMPLICIT_TOKEN"
# A shared app sets these in its own process, to take rights away. None holds a secret, so a ticket can store them.
_LIMITS = (_NO_LOGIN, "HF_TOKEN_PATH", model_code.FORBIDDEN)


@dataclass(frozen=True)
class Rights:
    limits: dict[str, str]  # environment variables
    directory: str  # a visitor's names are checked to be no paths here, which says nothing of any other directory

    @classmethod
    def of_this_process(cls) -> Self:
        return cls({name: os.environ[name] for name in _LIMITS if name in os.environ}, str(Path.cwd()))

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The job's environment, from the dispatcher's."""
        has_login = self.limits.get(_NO_LOGIN, "0") in ("", "0")
        dropped = _LIMITS if has_login else (*_LIMITS, *TOKEN_VARIABLES)
        return {name: value for name, value in environment.items() if name not in dropped} | self.limits
