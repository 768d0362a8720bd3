"""Answers to a file of prompts."""

import json
from collections.abc import Iterator

from workbench.config.teacher import GenerateConfig
from workbench.data.rows import Row
from workbench.data.sources.prompts import read_prompts
from workbench.errors import InputError
from workbench.synthesis.task import DUPLICATE, Task
from workbench.teacher import Teacher
from workbench.teacher.request import TeacherRequest


class Answers(Task):
    reply_tokens = 250

    def __init__(self, config: GenerateConfig) -> None:
        super().__init__(config)
        self._asked = self.within_limit(list(self._read_requests()))

    def first_requests(self) -> list[TeacherRequest]:
        return [request for _, request in self._asked]

    def write(self, teacher: Teacher) -> dict[str, list[Row]]:
        return {"train": list(self.answered(teacher, self._asked))}

    def _read_requests(self) -> Iterator[tuple[str, TeacherRequest]]:
        seen = set()
        for source in self.config.data:
            for prompt in read_prompts(source, self.config, self.notices):
                if prompt.problem:
                    raise InputError(prompt.where, prompt.problem.what, prompt.problem.fix)
                request = TeacherRequest(prompt.messages, prompt.tools, variables=prompt.variables)
                if (spelled := json.dumps(vars(request), sort_keys=True)) in seen:
                    self.dropped[DUPLICATE] += 1
                else:
                    seen.add(spelled)
                    yield prompt.where, request
