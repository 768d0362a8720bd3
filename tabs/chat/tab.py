"""Talk to a run, a checkpoint, an adapter or a model, beside its base."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import gradio as gr

from tabs.chat import views as chat_views
from tabs.chat.serving import ServerPanel
from tabs.components import views
from tabs.components.forms import Form
from tabs.components.page import QUIET, Page, Shown, handler, tell
from tabs.components.source_picker import SourcePicker
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.errors import InputError
from workbench.inference.conversation import open_calls, read_tools, result_message
from workbench.inference.dialogue import Attachment, Dialogue, Setup, Turn
from workbench.inference.ratings import DEFAULT_DATASET
from workbench.subprocesses import Subprocess

_FRAME_SECONDS = 0.1
_TOOLS_EXAMPLE = (
    '[{"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]'
)


def build(page: Page) -> None:
    tab = _Chat(page)
    with gr.Row():
        with gr.Column(scale=3, min_width=320):
            tab.lay_out_conversation()
        with gr.Column(scale=1, min_width=280):
            tab.lay_out_settings()
    tab.wire()


class _Chat:
    def __init__(self, page: Page) -> None:
        self.page, self.dialogue, self.attached = page, gr.State(Dialogue()), gr.State([])

    def lay_out_conversation(self) -> None:
        with gr.Row(elem_classes="fields"):
            self.source = SourcePicker(self.page)
        self.transcript = gr.HTML(
            chat_views.transcript(Dialogue()), css_template=chat_views.STYLE, elem_id="transcript"
        )
        with gr.Row(visible=False, elem_id="rating") as self.rating:
            self.good = gr.Button("👍 Good reply", size="md", min_width=130)
            self.bad = gr.Button("👎 Bad reply", size="md", min_width=130)
        with gr.Group(visible=False) as self.calling:
            self.call = gr.HTML()
            self.result = gr.Textbox(label="Tool result", placeholder="What the tool would answer", max_lines=8)
            self.send_result = gr.Button("Give the result", size="md")
        with gr.Row(visible=False, equal_height=False) as self.attaching:
            self.images = gr.HTML(css_template=chat_views.STYLE, elem_id="attached")
            self.detach = gr.Button("Remove images", size="md", scale=0)
        self.message = gr.Textbox(label="Message", placeholder="Enter sends; Shift+Enter starts a line.", max_lines=8)
        with gr.Row():
            self.send = gr.Button("Send", variant="primary", min_width=80)
            self.stop = gr.Button("Stop", variant="stop", visible=False, min_width=80)
            self.attach = gr.UploadButton("Add images", file_types=["image"], file_count="multiple", min_width=130)
            self.retry = gr.Button("Retry", interactive=False, min_width=80)
            self.clear = gr.Button("Clear", interactive=False, min_width=80)
        with gr.Accordion("Correct the last reply", open=False, visible=False) as self.correcting:
            self.corrected = gr.Textbox(label="Corrected reply", info="Tags for calls and reasoning count.", lines=3)
            info = "A new name starts a dataset. It appears in the Data tab."
            self.dataset = gr.Textbox("corrections", label="Save to dataset", info=info, max_lines=1)
            self.save = gr.Button("Save the correction", size="md")
        self.server = ServerPanel(self.page)

    def lay_out_settings(self) -> None:
        self.compare = gr.Checkbox(True, label="The base model answers too")
        self.system = gr.Textbox(label="System prompt", placeholder="Default: the template's", lines=2, max_lines=8)
        self.like_data = gr.Button("Take prompt and tools from the run's data", size="md")
        with gr.Accordion("Tools", open=False) as self.tools_section:
            self.tools = gr.Textbox(label="Tool definitions (JSON)", placeholder=_TOOLS_EXAMPLE, lines=5, max_lines=14)
        info = "Thumbs add rows to this dataset. Train on it with KTO."
        self.ratings = gr.Textbox(DEFAULT_DATASET, label="Dataset for thumbs", info=info, max_lines=1)
        self.sampling, self.loading = Form(ReplySettings), Form(LoadSettings)
        self.sampling.add_rest()
        self.loading.add_rest()
        self.page.link("Next: measure it", "Evaluate", size="md")

    def wire(self) -> None:
        self.server.wire(self.source, self.sampling, self.loading)
        typed = {self.message, self.result, self.corrected, self.dataset, self.compare, self.system, self.tools}
        typed |= {self.attached, self.ratings}
        inputs = {self.dialogue, *typed, *self.source.widgets, *self.sampling.widgets, *self.loading.widgets}
        buttons = {self.send, self.stop, self.retry, self.clear, self.rating, self.good, self.bad}
        outputs = {self.transcript, self.calling, self.call, self.correcting, self.tools_section, *typed, *buttons}

        def on(events: list[Any], function: Callable[[Shown], Any]) -> None:
            gr.on(events, handler(function), inputs, outputs, show_progress="hidden", api_visibility="private")

        on([self.send.click, self.message.submit], self._send)
        on([self.send_result.click, self.result.submit], self._give_result)
        on([self.retry.click], self._retry)
        on([self.clear.click], self._clear)
        on([self.good.click], lambda shown: self._rate(True, shown))
        on([self.bad.click], lambda shown: self._rate(False, shown))
        on([self.save.click], self._save)
        on([self.like_data.click], self._take_from_data)
        self.stop.click(Dialogue.stop, self.dialogue, **QUIET)
        self.attach.upload(handler(self._attach), [self.attached, self.attach], self.attached, **QUIET)
        self.detach.click(lambda: [], outputs=self.attached, **QUIET)
        self.attached.change(_show_attached, self.attached, [self.attaching, self.images], **QUIET)

    def _attach(self, attached: list[Attachment], files: list[str] | None) -> list[Attachment]:
        return attached + [Attachment.read(self.page.access.source(str(file))) for file in files or ()]

    def _send(self, shown: Shown) -> Iterator[Shown]:
        asked = [*_idle(shown[self.dialogue]).turns, Turn.asking(shown[self.message], shown[self.attached])]
        yield from self._answer(shown, asked, {self.message: "", self.attached: []})

    def _give_result(self, shown: Shown) -> Iterator[Shown]:
        dialogue = _idle(shown[self.dialogue])
        asked = [*dialogue.turns, Turn(result_message(dialogue.messages, shown[self.result]))]
        if open_calls([turn.message for turn in asked]):
            dialogue.turns = asked
            yield self._state(dialogue) | {self.result: ""}
        else:
            yield from self._answer(shown, asked, {self.result: ""})

    def _retry(self, shown: Shown) -> Iterator[Shown]:
        if not self._setup(shown).settings.temperature:
            gr.Info("At temperature 0, the same settings give the same reply. Raise it under Sampling.")
        yield from self._answer(shown, _idle(shown[self.dialogue]).without_last_reply(), {})

    def _answer(self, shown: Shown, asked: list[Turn], emptied: Shown) -> Iterator[Shown]:
        """What stood in the `emptied` widgets returns there if no reply comes of it."""
        dialogue, setup = shown[self.dialogue], self._setup(shown)
        before, dialogue.busy = dialogue.turns, True
        with ThreadPoolExecutor(1) as thread:
            writing, frame = thread.submit(dialogue.answer, asked, setup), ""
            try:
                yield self._state(dialogue) | emptied
                while not wait([writing], _FRAME_SECONDS).done:
                    if frame != (frame := chat_views.transcript(dialogue)):
                        yield {self.transcript: frame}
            finally:
                dialogue.stop()  # in case the reader has left
                dialogue.busy = False
        yield self._state(dialogue) | {box: shown[box] for box in emptied if dialogue.turns is before}
        writing.result()

    def _clear(self, shown: Shown) -> Shown:
        _idle(shown[self.dialogue]).turns = []
        return self._state(shown[self.dialogue])

    def _rate(self, good: bool, shown: Shown) -> Shown:
        dialogue, name = _idle(shown[self.dialogue]), shown[self.ratings].strip()
        dialogue.rate(good, name, shown[self.system], read_tools(shown[self.tools]))
        tell(f"Saved to the dataset {name}.")
        return {thumb: gr.Button(interactive=False) for thumb in (self.good, self.bad)}

    def _save(self, shown: Shown) -> Shown:
        dialogue, name = _idle(shown[self.dialogue]), shown[self.dataset].strip()
        dialogue.correct(shown[self.corrected], name, shown[self.system], read_tools(shown[self.tools]))
        tell(f"Saved to the dataset {name}.")
        return self._state(dialogue)

    def _take_from_data(self, shown: Shown) -> Shown:
        with Subprocess() as subprocess:
            opening = subprocess.call("workbench.inference.opening:opening_of", self.source.read(shown))
        return {
            self.system: opening.system,
            self.tools: json.dumps(opening.tools, indent=2, ensure_ascii=False) if opening.tools else "",
            self.tools_section: gr.Accordion(open=bool(opening.tools)),
            self.message: shown[self.message] or opening.question,
            self.attached: shown[self.attached] or list(map(Attachment.read, opening.images)),
        }

    def _setup(self, shown: Shown) -> Setup:
        sampling, loading = (form.read_from(shown) for form in (self.sampling, self.loading))
        return Setup(
            source=self.source.read(shown),
            loading=self.page.config(LoadSettings, loading),
            settings=ReplySettings(**sampling),
            system=shown[self.system],
            tools=read_tools(shown[self.tools]),
            compare=shown[self.compare],
        )

    def _state(self, dialogue: Dialogue) -> Shown:
        answers = [turn.answer for turn in dialogue.turns if turn.answer]
        ready = bool(answers) and not dialogue.busy
        calls = open_calls(dialogue.messages) if ready else []
        asks = [
            f"The model calls {call['name']} with {json.dumps(call['arguments'], ensure_ascii=False)}" for call in calls
        ]
        return {
            self.transcript: chat_views.transcript(dialogue),
            self.calling: gr.Group(visible=bool(calls)),
            self.call: views.note(asks[0], "good") if calls else "",
            self.send: gr.Button(visible=not dialogue.busy),
            self.stop: gr.Button(visible=dialogue.busy),
            self.retry: gr.Button(interactive=ready),
            self.clear: gr.Button(interactive=ready),
            self.rating: gr.Row(visible=ready),
            **{thumb: gr.Button(interactive=ready and not answers[-1].rated) for thumb in (self.good, self.bad)},
            self.correcting: gr.Accordion(visible=ready),
            self.corrected: answers[-1].reply.text if ready else "",
        }


def _show_attached(attached: list[Attachment]) -> tuple[gr.Row, str]:
    return gr.Row(visible=bool(attached)), chat_views.images(attached)


def _idle(dialogue: Dialogue) -> Dialogue:
    if dialogue.busy:
        raise InputError("Chat", "a reply is still being written", "Wait for it, or press Stop.")
    return dialogue
