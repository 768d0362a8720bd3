"""What every tab is built with."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from html import escape
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import gradio as gr

from tabs.components import wording
from tabs.server.access import Access
from workbench import legacy
from workbench.config.settings import Settings, describe
from workbench.config.train import TrainConfig
from workbench.errors import Failure, InputError
from workbench.runs.store.folder import Run, all_runs

Group = TypeVar("Group", bound=Settings)
Values = dict[str, Any]
Shown = dict[Any, Any]  # values or updates, by widget
Widgets = Sequence[gr.components.Component]

# For events that keep widgets in step: no spinner, and each in its turn.
QUIET: dict[str, Any] = {
    "show_progress": "hidden",
    "api_visibility": "private",
    "trigger_mode": "multiple",
    "concurrency_limit": 1,
}
# For events that only show something: of many in a row, the last one counts.
LATEST = QUIET | {"trigger_mode": "always_last", "concurrency_limit": "default"}


class Page:
    """The choices that pass from tab to tab. Each open browser tab has its own.

    `settings` holds the next run's settings by name (`model`, `data` and so on) as typed, so read it through `config`.
    `run` holds the chosen run's name. A tab changes either by having it among a handler's outputs.
    """

    def __init__(self, blocks: gr.Blocks, access: Access, first_settings: Values) -> None:
        self.access = access
        self.settings = gr.State(first_settings)
        self.run = gr.State(None)
        # No tab opens until `finish` has restored the choices, so no tab can overwrite them with its defaults.
        self.tabs = gr.Tabs(selected="none", elem_id="tabs", overflow_behavior="wrap")
        self._blocks = blocks
        self._tabs: list[gr.Tab] = []
        self._timers: dict[gr.Timer, gr.Tab] = {}

    @contextmanager
    def tab(self, name: str) -> Iterator[None]:
        with self.tabs, gr.Tab(name, id=name, elem_id=name.lower()) as tab:
            self._tabs.append(tab)
            tab.select(None, js=f"() => tabOpening('{name}')")
            yield

    def finish(self) -> None:
        """Wire what needs every tab, and what lets a reload return to the same place.

        The address names the open tab and the run, and the browser's storage holds the settings.
        """
        query, stored = (gr.Textbox(visible="hidden", container=False) for _ in range(2))
        restored = [self.settings, self.run, self.tabs]
        recall = "() => [firstQuery, localStorage.getItem('train')]"
        self._blocks.load(self._restore, [query, stored], restored, js=recall, **QUIET)
        self.settings.change(lambda values: json.dumps(values), self.settings, stored, **QUIET)
        stored.change(None, stored, js="text => text && localStorage.setItem('train', text)")
        for tab in self._tabs:  # an event's listeners run one after the other, so these come last
            tab.select(None, js=f"() => tabOpened('{tab.id}')")
            if self._timers:
                tab.select(functools.partial(self._switch_timers, tab), outputs=list(self._timers), **QUIET)

    def _restore(self, query: str, stored: str | None) -> tuple[Values, str | None, gr.Tabs]:
        """A plain address leads to the run that is training, or else to the first tab."""
        tab, run = map(dict(parse_qsl(query)).get, ("tab", "run"))
        if not tab and (training := next((run for run in all_runs() if run.is_locked()), None)):
            tab, run = "Train", training.name
        names = [tab.id for tab in self._tabs]
        return self.settings.value | _valid_settings(stored), run, self.go_to(tab if tab and tab in names else names[0])

    def _switch_timers(self, opened: gr.Tab) -> dict[gr.Timer, gr.Timer]:
        return {timer: gr.Timer(active=tab is opened) for timer, tab in self._timers.items()}

    def on_open(
        self, function: Callable[..., Any], inputs: Widgets = (), outputs: Widgets = (), js: str | None = None
    ) -> Any:
        """Run a handler whenever the tab that is being built comes into view."""
        return self._tabs[-1].select(handler(function), list(inputs), list(outputs), js=js, **QUIET)

    def timer(self, seconds: float) -> gr.Timer:
        """A timer that ticks only while the tab that is being built is open."""
        timer = gr.Timer(seconds, active=False)
        self._timers[timer] = self._tabs[-1]
        return timer

    def go_to(self, tab: str) -> gr.Tabs:
        """What a handler returns for the output `page.tabs`, to open another tab."""
        return gr.Tabs(selected=tab)

    def link(self, label: str, tab: str, **options: Any) -> gr.Button:
        """A button that opens another tab."""
        button = gr.Button(label, **options)
        button.click(lambda: self.go_to(tab), outputs=self.tabs, **QUIET)
        return button

    def config(self, group: type[Group], values: Mapping[str, Any]) -> Group:
        """The checked settings of `group` among `values`."""
        config = group.from_dict({name: value for name, value in values.items() if name in describe(group)})
        self.access.settings(config)
        return config

    def find_run(self, name: str | None) -> Run:
        if not name:
            raise InputError("Run", "none is chosen", "Choose one, or start one in the Train tab.")
        return Run.find(self.access.source(name))

    def run_picker(self, label: str = "Run", any_source: bool = False, **options: Any) -> gr.Dropdown:
        """A list of runs that follows and sets `run`, and starts on the newest. Listen to its `change`.

        With `any_source`, it keeps a model, an adapter or a checkpoint that was typed in place of a run.
        """
        # Custom values spare Gradio's check against the choices, which are stale as soon as a run is made.
        picker = gr.Dropdown([], value=None, label=label, interactive=True, allow_custom_value=True, **options)
        self.on_open(lambda chosen: run_choices(chosen, any_source), [self.run], [picker])
        picker.input(lambda name: name, picker, self.run, **QUIET)
        picker.change(None, picker, js="name => remember('run', name)")
        return picker


def _valid_settings(stored: str | None) -> Values:
    """Those that still mean something. They were stored as typed, perhaps by another release."""
    try:
        values = legacy.current_keys(json.loads(stored or "{}"))
    except (ValueError, AttributeError):
        return {}
    valid = {}
    for name, setting in describe(TrainConfig).items():
        with suppress(KeyError, InputError):
            valid[name] = setting.parse(values[name])
    return valid


def run_choices(chosen: str | None, any_source: bool = False) -> gr.Dropdown:
    """What a handler returns to bring a run picker up to date."""
    names = [run.name for run in all_runs()]
    typed = any_source and not set(chosen or "").isdisjoint("/@")  # a plain name is that of a run since deleted
    return gr.Dropdown(choices=names, value=chosen if typed or chosen in names else next(iter(names), None))


def handler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Show an `InputError` or `Failure` of a handler, plain or generator, as one message without a traceback."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _plain_errors():
            return function(*args, **kwargs)

    @functools.wraps(function)
    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with _plain_errors():
            yield from function(*args, **kwargs)

    return stream if inspect.isgeneratorfunction(function) else call


def tell(text: str) -> None:
    """A passing message. Gradio's own would read the text as HTML."""
    gr.Info(escape(text), title="Done", duration=5)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, Failure) as error:
        title = "That can't be used" if isinstance(error, InputError) else "That didn't work"
        raise gr.Error(escape(wording.reword(str(error))), title=title, duration=30, print_exception=False) from None
