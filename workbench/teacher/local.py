"""A teacher on this machine, on either engine. A grammar holds its replies to the form that is asked for."""

import dataclasses
import functools
import json
import secrets
from collections.abc import Generator, Sequence

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.settings import describe
from workbench.errors import InputError
from workbench.inference.batches import batches
from workbench.inference.constraints import Requirements
from workbench.inference.model import Model, Request
from workbench.inference.source import find_source
from workbench.progress import OnProgress
from workbench.replies.parsing import parse_reply
from workbench.teacher.request import CUT_OFF, TOO_LONG, Answer, TeacherRequest


class LocalTeacher:
    """The model is loaded at the first request, so a job whose answers are all on record loads none."""

    def __init__(
        self, source: str, loading: LoadSettings, replying: ReplySettings, batch_size: int, on_progress: OnProgress
    ) -> None:
        self._source, self._batch_size, self._on_progress = find_source(source), batch_size, on_progress
        self._loading, self._replying = loading, replying
        self._seed = secrets.randbelow(2**31) if replying.seed is None else replying.seed
        self.name = self._source.name

    @property
    def identity(self) -> str:
        loading = [getattr(self._loading, name) for name in describe(LoadSettings)]
        replying = [getattr(self._replying, name) for name in describe(ReplySettings)]
        return json.dumps([self._source.location, self._source.fingerprint(), loading, replying])

    def answer(self, requests: Sequence[TeacherRequest]) -> Generator[tuple[int, Answer], None, None]:
        asked, prompts = list(map(self._for_model, requests)), {}
        for index, request in enumerate(asked):
            try:
                prompts[index] = self._model.prompt(request)
            except InputError as refusal:
                yield index, Answer(None, refusal.what)
            if len(prompts.get(index, ())) >= self._model.context:
                del prompts[index]
                yield index, Answer(None, TOO_LONG)
        for batch in batches(prompts, self._batch_size):
            for row, reply in self._model.reply_batch([asked[index] for index in batch]):
                message = parse_reply(reply.text, asked[batch[row]].tools)
                yield batch[row], Answer(message, CUT_OFF if reply.finish == "length" else None)

    def close(self) -> None:
        vars(self).pop("_model", None)

    @functools.cached_property
    def _model(self) -> Model:
        return Model(self._source, self._loading, self._on_progress)

    def _for_model(self, request: TeacherRequest) -> Request:
        seed = (self._seed + request.seed) % 2**31
        settings = dataclasses.replace(self._replying, temperature=request.temperature, seed=seed)
        requirements = Requirements(json_schema=request.schema)
        return Request(request.messages, request.tools, settings, requirements, variables=request.variables or {})
