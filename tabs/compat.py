"""All that the page takes from Gradio beyond its documented API. `check` fails loudly if a release drops any of it."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gradio as gr
from gradio import utils

from workbench.errors import Failure

# Without this, Gradio fetches the page once at launch, and gives up if that takes three seconds.
LAUNCH_OPTIONS = {"_frontend": False}
_SERVER_PARTS = ("uvicorn.protocols.http.auto", "uvicorn.protocols.websockets.auto", "uvicorn.lifespan.on")


def check(blocks: gr.Blocks) -> None:
    """Call this with the empty blocks, before anything is built in them."""
    widget = gr.Textbox(render=False)
    found = {
        "Blocks.blocks": hasattr(blocks, "blocks"),
        "Blocks.fns": hasattr(blocks, "fns"),
        "Blocks.share": hasattr(blocks, "share"),
        "Blocks.launch(_frontend)": LAUNCH_OPTIONS.keys() <= inspect.signature(blocks.launch).parameters.keys(),
        "Component._id": hasattr(widget, "_id"),
        "Component.constructor_args": hasattr(widget, "constructor_args"),
        "utils.get_upload_folder": hasattr(utils, "get_upload_folder"),
    }
    if missing := [name for name, present in found.items() if not present]:
        fix = "Install the tested version: in the project's folder, run `pip install -c constraints.txt .`."
        raise Failure(f"Gradio {gr.__version__} lacks {', '.join(missing)}, which the page needs. {fix}")


def widget_id(widget: gr.components.Component) -> int:
    """The number by which the browser knows a widget that the page was built with."""
    return widget._id


def built_label(widget: gr.components.Component) -> str:
    """The label before translation. It identifies an event's target, which may be a copy with a new id."""
    return widget.constructor_args["label"]


def all_widgets(blocks: gr.Blocks) -> Iterable[Any]:
    """Every component and layout of the page."""
    return blocks.blocks.values()


def value_after(update: Any, before: Any) -> Any:
    """A widget's value once a handler has returned `update` for it, which is a value or a component."""
    return update.constructor_args.get("value", before) if isinstance(update, gr.components.Component) else update


def upload_folder() -> Path:
    """Where uploads arrive. Gradio serves every file in it."""
    return Path(utils.get_upload_folder())


def serve_own_scripts(blocks: gr.Blocks) -> None:
    """While `share` is set, Gradio's page takes its script from a CDN, which our content policy forbids.

    The tunnel stays open without it.
    """
    blocks.share = False


def prepare_launch(blocks: gr.Blocks) -> None:
    """Spare the finished page some needless work of Gradio's."""
    os.environ["MPLBACKEND"] = "agg"  # or the first event waits while Gradio has Matplotlib look for a display
    # At every event, the browser goes through each component that has ever had a progress state, shown or not.
    for event in blocks.fns.values():
        if event.show_progress == "hidden":
            event.show_progress_on = []
    for part in _SERVER_PARTS:  # Gradio gives the server five seconds, too few to import these on a busy machine
        importlib.import_module(part)


def prepare_queue() -> None:
    """Call this before the blocks are made, as their queue reads these variables then."""
    # After each event, Gradio would sum up its last 10,000 with pandas, for a dashboard that is turned off.
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(sys.maxsize)
    os.environ["GRADIO_DEFAULT_CONCURRENCY_LIMIT"] = "8"  # `blocks.queue` would build the whole server once more
