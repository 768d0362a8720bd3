"""What the page calls in its chat subprocess. The last model stays loaded."""

import gc
from collections.abc import Iterator

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.inference.conversation import Reply
from workbench.inference.model import Model
from workbench.inference.source import find_source
from workbench.progress import OnProgress, ignore
from workbench.replies.parsing import Message, Tools

_loaded: dict[object, Model] = {}


def load(source: str, loading: LoadSettings, on_progress: OnProgress = ignore) -> tuple[str, str | None]:
    """The names of the model and of its base."""
    model = _model(source, loading, on_progress)
    return model.name, model.base_name


def reply(
    source: str, loading: LoadSettings, messages: list[Message], tools: Tools, settings: ReplySettings, base: bool
) -> Iterator[Reply]:
    yield from _model(source, loading).reply(messages, tools, settings, base)


def _model(source: str, loading: LoadSettings, on_progress: OnProgress = ignore) -> Model:
    found = find_source(source)
    key = (found.location, found.fingerprint(), loading)
    if key not in _loaded:
        _loaded.clear()
        gc.collect()  # so that two models are never held at once
        _loaded[key] = Model(found, loading, on_progress)
    return _loaded[key]
