"""Form fields made from groups of settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gradio as gr

from tabs import compat
from tabs.components.wording import label
from workbench.config.settings import Setting, Settings, describe

ASIDE = " · "  # in a dropdown's entry, between the value and what is said about it


class Form:
    """The widgets for some settings of `group`. Call `add` wherever fields should stand."""

    def __init__(self, group: type[Settings]) -> None:
        self.settings = describe(group)
        self.fields: dict[str, gr.components.Component] = {}
        self.sections: dict[str, str] = {}  # for each folded field, the title of its section

    def add(self, *names: str) -> None:
        """Lay out fields in a grid."""
        with gr.Row(elem_classes="fields"):
            for name in names:
                self.fields[name] = _field(self.settings[name])

    def add_rest(
        self, skip: Collection[str] = (), first: Sequence[str] = (), within: str = ""
    ) -> dict[str, gr.Accordion]:
        """Lay out all settings that have no field yet, in a folded section for each group. `first` orders titles.

        `within` is the title of a section that hides these in turn, so that a message can lead the way to a field.
        """
        groups: dict[str, list[str]] = {title: [] for title in first}
        for name, setting in self.settings.items():
            if name not in self.fields and name not in skip:
                groups.setdefault(setting.group, []).append(name)
        sections = {}
        for title in filter(groups.get, groups):
            with gr.Accordion(title, open=False) as sections[title]:
                self.add(*groups[title])
            self.sections |= dict.fromkeys(groups[title], f"{within} → {title}" if within else title)
        return sections

    @property
    def widgets(self) -> list[gr.components.Component]:
        """The fields, in the order that `read` and `fill` use."""
        return list(self.fields.values())

    def widgets_of(self, *names: str) -> list[gr.components.Component]:
        """The fields of those of these settings that have one."""
        return [self.fields[name] for name in names if name in self.fields]

    def read(self, shown: Sequence[Any]) -> dict[str, Any]:
        """Settings from the values of `widgets`, not yet checked. An empty field means the default."""
        values = {}
        for name, value in zip(self.fields, shown, strict=True):
            if isinstance(value, str):
                if isinstance(self.fields[name], gr.Dropdown):  # an entry that was edited keeps its aside
                    value = value.partition(ASIDE)[0]
                lines = [line.strip() for line in value.splitlines() if line.strip()]
                value = lines if self.settings[name].repeated else value.strip()
            values[name] = self.settings[name].default if value in (None, "", []) else value
        return values

    def read_from(self, shown: Mapping[Any, Any]) -> dict[str, Any]:
        """As `read`, from values by widget."""
        return self.read([shown[widget] for widget in self.widgets])

    def edited(self, event: gr.EventData, shown: Sequence[Any]) -> dict[str, Any]:
        """Only the setting whose field raised the event. Events overtake each other, so the rest may be stale."""
        edited, values = compat.built_label(event.target), self.read(shown)
        return {name: values[name] for name, field in self.fields.items() if compat.built_label(field) == edited}

    def updates(self, changes: Mapping[str, Any]) -> dict[Any, Any]:
        """New values for only the fields that `changes` names. Someone may be typing in another."""
        filled = zip(self.fields.items(), self.fill(changes), strict=True)
        return {field: value for (name, field), value in filled if name in changes}

    def fill(self, values: Mapping[str, Any]) -> list[Any]:
        """The values for `widgets` that show these settings."""
        shown = []
        for name, field in self.fields.items():
            setting = self.settings[name]
            value = values.get(name, setting.default)
            shown.append(_as_text(setting, value) if isinstance(field, gr.Textbox) else _as_choice(value))
        return shown


def _field(setting: Setting) -> gr.components.Component:
    common = {"label": label(setting.name), "info": setting.help, "interactive": True}
    if setting.kind is bool:
        return gr.Checkbox(setting.default, **common)
    if setting.choices:
        choices = [(str(choice), choice) for choice in setting.choices]
        if setting.optional:
            choices.insert(0, ("none", ""))
        return gr.Dropdown(choices, value=_as_choice(setting.default), multiselect=setting.repeated, **common)
    # Numbers are typed as text too: that allows 2e-4, and the settings give the message for a bad one.
    if setting.repeated:
        return gr.Textbox("", placeholder="one on each line", lines=2, **common)
    return gr.Textbox("", placeholder="" if setting.default is None else str(setting.default), max_lines=1, **common)


def _as_text(setting: Setting, value: Any) -> str:
    if value is None or value == setting.default:
        return ""
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _as_choice(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else "" if value is None else value
