"""Joins the tabs into one page and serves it."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import gradio as gr
from starlette.middleware import Middleware

from tabs import compat, demo_page
from tabs.components import frame
from tabs.components.page import Page
from tabs.server.access import Access
from tabs.server.guard import Guard
from workbench.demo.service import Demo
from workbench.errors import InputError
from workbench.loopback import LOOPBACK
from workbench.machine import default_model

TABS = ("Data", "Train", "Runs", "Chat", "Evaluate", "Publish")
USER = "workbench"
_LARGEST_SHARED_UPLOAD = 2**31


def build(access: Access, tabs: Sequence[str] = TABS) -> gr.Blocks:
    with _framed() as blocks:
        page = Page(blocks, access, {"model": default_model()})
        for name in tabs:
            with page.tab(name):
                importlib.import_module(f"tabs.{name.lower()}.tab").build(page)
        page.finish()
    return blocks


def build_demo(demo: Demo) -> gr.Blocks:
    """None of the tabs is in it, so none of their handlers can be reached."""
    with _framed() as blocks:
        demo_page.build(blocks, demo)
    return blocks.queue(max_size=500)


def launch(
    blocks: gr.Blocks,
    host: str = "127.0.0.1",
    port: int | None = None,
    share: bool = False,
    password: str | None = None,
    in_space: bool = False,
    largest_upload: int | None = None,
) -> str:
    """Serve in a background thread, and return the local address. An app with a password counts as shared."""
    shared = bool(password) or in_space
    if (share or host not in LOOPBACK) and not shared:
        raise ValueError("A shared app needs a password.")
    largest_upload = largest_upload or (_LARGEST_SHARED_UPLOAD if shared else None)
    compat.prepare_launch(blocks)
    try:
        _, address, _ = blocks.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            share=share,
            auth=(USER, password) if password else None,
            app_kwargs={"middleware": [Middleware(Guard, shared, in_space, largest_upload)]},
            max_file_size=largest_upload,
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
            max_threads=100,  # also the most events at once; each visitor who waits in the demo has one
            quiet=True,
            prevent_thread_lock=True,
            **frame.launch_options(blocks),
            **compat.LAUNCH_OPTIONS,
        )
    except OSError:
        where = f"{host}:{port or os.environ.get('GRADIO_SERVER_PORT', 7860)}"
        fix = "Choose another --port or --host. If the machine is very busy, try again."
        raise InputError(where, "the app can't listen there", fix) from None
    compat.serve_own_scripts(blocks)
    return address


@contextmanager
def _framed() -> Iterator[gr.Blocks]:
    compat.prepare_queue()
    with gr.Blocks(title=frame.TITLE, analytics_enabled=False, fill_width=True) as blocks:
        compat.check(blocks)
        frame.lay_out_header()
        yield blocks
