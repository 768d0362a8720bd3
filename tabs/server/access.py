"""What the people who reach the page may do. Handlers ask here before they use anything that was typed."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tabs import compat
from workbench.config.settings import Settings, describe
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.models import model_code, model_folder
from workbench.teacher import is_address
from workbench.training.environments import environment_file
from workbench.training.rewards import reward_file

# A Hub id, or the name of a run, a sample or an imported dataset.
_NAME = re.compile(r"\w[\w.@+= -]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Access:
    """The defaults are those of the machine's owner. In a shared app, everyone is a visitor."""

    paths: bool = True
    code: bool = True
    hub_login: bool = True
    owner: bool = True  # no flag gives visitors this

    def source(self, given: str) -> str:
        """A model, dataset, run or file to read. Visitors may give names, Hub ids and their uploads."""
        if self.paths or not given or _is_upload(given):
            return given
        if _NAME.fullmatch(given) and not any(map(os.path.lexists, (given, given.rpartition("@")[0]))):
            return given
        raise InputError(given, "a shared app opens no path on its machine", _ask("Upload the file", "--allow-paths"))

    def destination(self, given: str) -> str:
        """A file or folder to write. Visitors must leave it empty, and get the default place."""
        if self.paths or not given:
            return given
        raise InputError(given, "a shared app writes to no chosen path", _ask("Leave it empty", "--allow-paths"))

    def reward(self, given: str) -> str:
        file = reward_file(given)
        if file is None or self.code:
            return given
        if given.startswith("json:"):
            self.source(file)
            return given
        raise InputError(given, "a shared app runs no Python reward", _ask("Use a built-in one", "--allow-code"))

    def environment(self, given: str) -> str:
        """A shipped environment is for everyone, and a Python file only for those who may run code."""
        if self.code or not environment_file(given):
            return given
        raise InputError(given, "a shared app runs no Python environment", _ask("Use a shipped one", "--allow-code"))

    def teacher(self, given: str) -> str:
        """A teacher or a judge. An address would let a visitor reach this machine's network, with the owner's key."""
        if not is_address(given):
            return self.source(given)
        if self.owner:
            return given
        raise InputError("Address", "a shared app calls none", "Choose a model. The owner can use the command line.")

    def benchmark(self, given: str) -> str:
        """A task's file can run Python code."""
        if self.code or not given.endswith((".yaml", ".yml")):
            return self.source(given)
        raise InputError(given, "a shared app runs no task's file", _ask("Give a task's name", "--allow-code"))

    def consent(self) -> None:
        """Before a model's own code is allowed to run."""
        if not self.code:
            raise InputError("Model", "a shared app runs no model's own code", _ask("Choose another", "--allow-code"))

    def serving(self) -> None:
        """Before the model server is started or stopped."""
        if not self.owner:
            raise InputError("Server", "a shared app starts and stops none", "The owner can use `workbench serve`.")

    def capturing(self) -> None:
        """Before an agent of this machine is started."""
        if not self.owner:
            raise InputError("Agent", "a shared app starts none", "The owner can use `workbench agent capture`.")

    def runnable(self, config: TrainConfig) -> None:
        """Before settings go to the queue, which the owner's own command may be serving. They may be the owner's."""
        for reward in config.reward:
            if not reward.startswith("json:"):
                self.reward(reward)
        self.environment(config.environment or "")
        if not self.code and model_code.trusted_models():
            for model in filter(None, (config.model, config.teacher)):
                if model_code.is_trusted(model, model_folder(model, weights=False)):
                    self.consent()

    def hub_token(self, typed: str | None) -> str | None:
        """The typed token, or None for the login on this machine."""
        if typed and typed.strip():
            return typed.strip()
        if self.hub_login:
            return None
        raise InputError("Token", "a shared app doesn't use its owner's", _ask("Paste your own", "--allow-hub-login"))

    def settings(self, config: Settings) -> None:
        """Check every text that is not known to be harmless, so that a new setting is guarded from the start."""
        checks = {"reward": self.reward, "environment": self.environment, "benchmark": self.benchmark}
        checks |= {"teacher": self.teacher, "judge": self.teacher}
        for name, setting in describe(type(config)).items():
            if setting.kind is str and not setting.choices and not setting.free_text:
                check = checks.get(name, self.source)
                for text in setting.each(getattr(config, name)):
                    check(text)
        if getattr(config, "fetch_images", False) and not self.paths:
            fix = _ask("Put the images into the upload", "--allow-paths")
            raise InputError("--fetch-images", "a shared app fetches no address from its machine", fix)
        if isinstance(config, TrainConfig):
            self.runnable(config)


def _is_upload(given: str) -> bool:
    with suppress(OSError, ValueError):  # too long for a path, or with a null in it
        path = Path(given)
        return path.is_absolute() and path.is_file() and compat.upload_folder().resolve() in path.resolve().parents
    return False


def _ask(instead: str, flag: str) -> str:
    return f"{instead}, or ask the owner to start the app with {flag}."
