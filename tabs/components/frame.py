"""What surrounds the tabs: the header, and the page's style, scripts and languages."""

from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import languages, views
from tabs.components.page import LATEST
from tabs.components.theme import theme
from workbench import units
from workbench.machine import host_memory, memory_in_use, this_machine
from workbench.paths import ASSETS

TITLE = "Fine-tune Workbench"
_FILES = ASSETS / "page"


def lay_out_header() -> None:
    top = gr.HTML(_header(), elem_id="top")
    gr.Timer(5).tick(_header, outputs=top, **LATEST)


def launch_options(blocks: gr.Blocks) -> dict[str, Any]:
    """For `blocks.launch`, once the blocks are complete."""
    scripts = "".join(f"<script>{{{_read(path)}}}</script>" for path in sorted(_FILES.glob("scripts/[!.]*.js")))
    return {
        "theme": theme(),
        "head": f"<style>{_read('style.css')}</style>{scripts}",
        "favicon_path": _FILES / "icon.svg",
        "footer_links": ["settings"],
        "i18n": languages.translate(blocks),
    }


def _header() -> str:
    machine, used = this_machine(), memory_in_use()
    # A Mac's GPU is granted only a part of the memory, while `used` counts all of it.
    total = machine.memory if machine.device == "cuda" else host_memory()
    memory = views.meter(f"{units.size(used)} of {units.size(total)} in use", used, total)
    return f"<header><h1>{_read('icon.svg')}{TITLE}</h1><p><span>{escape(machine.name)}</span>{memory}</p></header>"


def _read(name: str | Path) -> str:
    return (_FILES / name).read_text(encoding="utf-8")
