"""Capture an installed agent's system prompt and tools, for logs that lack them."""

from collections.abc import Iterator

import gradio as gr

from tabs.components import notices, views
from tabs.components.page import QUIET, Page, Shown, handler
from workbench.agents.capture import capture
from workbench.agents.connections import AGENTS
from workbench.data.logs.captures import capture_file, write_capture
from workbench.errors import Failure, InputError

_ABOUT = (
    "Most logs lack the system prompt and tools that their agent sends. This starts the agent in an empty folder and "
    "keeps both for training. No model answers, so it runs no command."
)


class CapturePanel:
    def __init__(self, page: Page) -> None:
        self._page = page
        self.count = gr.State(0)  # it rises with each capture, after which the logs read differently
        with gr.Column(visible=page.access.owner, elem_id="capture"):
            choices = [(agent.title, name) for name, agent in AGENTS.items()]
            agent = gr.Dropdown(choices, value="pi", label="Agent to capture", info=_ABOUT, interactive=True)
            button = gr.Button("Capture its prompt and tools", size="md")
            self._status = gr.HTML()
        button.click(handler(self._capture), [agent, self.count], [self._status, self.count], **QUIET)
        agent.change(lambda: "", outputs=self._status, **QUIET)

    def _capture(self, name: str, count: int) -> Iterator[Shown]:
        self._page.access.capturing()
        yield {self._status: views.progress("Starting")}
        try:
            found, replaced = capture(AGENTS[name], [])
            write_capture(found, capture_file(found.agent))
        except (InputError, Failure) as error:
            yield {self._status: notices.notice(str(error), [])}
            return
        facts = {
            "Characters of the system prompt": sum(map(len, found.system)),
            "Tools": ", ".join(tool["function"]["name"] for tool in found.tools),
            "Secrets redacted": replaced.total(),
        }
        yield {self._status: views.facts(facts), self.count: count + 1}
