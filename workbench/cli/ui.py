"""`workbench ui`"""

import argparse
import gc
import os
import secrets
import signal
import tempfile
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from workbench.demo.limits import MODEL, Limits
from workbench.errors import InputError
from workbench.loopback import LOOPBACK
from workbench.models import model_code, model_folder
from workbench.runs.queue.rights import TOKEN_VARIABLES

_ALLOWANCES = {
    "paths": "Visitors may read and write this machine's files.",
    "code": "Visitors may run Python rewards and models' own code, and so anything.",
    "hub_login": "Visitors may use your Hugging Face token.",
}
# With these, Gradio would serve more files, open more ports, or let a visitor edit the app.
_GRADIO_OPENINGS = ("GRADIO_ALLOWED_PATHS", "GRADIO_NUM_WORKERS", "GRADIO_VIBE_MODE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="Default: 127.0.0.1. Any address beyond loopback makes the app a shared one.")
    parser.add_argument("--port", type=int, help="Default: the first free one from 7860.")
    parser.add_argument("--no-browser", action="store_true", help="Don't open the page.")
    shared = parser.add_argument_group(
        "Sharing", "A shared app asks for a password: that in WORKBENCH_PASSWORD, or a new one, which is printed."
    )
    shared.add_argument("--share", action="store_true", help="Open a public link through Gradio's tunnel.")
    for name, text in _ALLOWANCES.items():
        shared.add_argument(f"--allow-{name.replace('_', '-')}", action="store_true", help=text)
    demo = parser.add_argument_group("Demo")
    demo.add_argument("--demo", action="store_true", help="Serve the limited page for the public, as a Space does.")
    demo.add_argument("--demo-model", metavar="MODEL", help=f"The one model that it trains. Default: {MODEL}.")


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to tidy up as after Ctrl-C
    gc.disable()  # the start makes many objects, and next to no garbage
    with serving(arguments) as blocks:
        gc.freeze()
        gc.enable()
        blocks.block_thread()


@contextmanager
def serving(arguments: argparse.Namespace) -> Iterator[Any]:
    """Yields Gradio's blocks."""
    in_space = bool(os.environ.get("SPACE_ID"))
    is_demo = arguments.demo or in_space
    host = arguments.host or (os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0") if in_space else "127.0.0.1")
    share = not in_space and (arguments.share or os.environ.get("GRADIO_SHARE", "").lower() == "true")
    shared = not in_space and (share or host not in LOOPBACK)
    allowed = {name: getattr(arguments, f"allow_{name}") or not (shared or is_demo) for name in _ALLOWANCES}
    _check(arguments, is_demo)
    given = os.environ.get("WORKBENCH_PASSWORD")
    password = (given or secrets.token_urlsafe(12)) if shared else None

    with ExitStack() as stack:
        # The libraries read their variables when they are imported, here and in every subprocess.
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        if shared or is_demo:
            scratch = tempfile.TemporaryDirectory(prefix="workbench-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(scratch)).resolve()
            _confine(folder, allowed)
        from tabs import launcher
        from tabs.components import frame

        blocks = _demo(arguments.demo_model or MODEL, folder, stack) if is_demo else _app(allowed, shared)
        largest_upload = Limits.upload_bytes if is_demo else None
        address = launcher.launch(blocks, host, arguments.port, share, password, in_space, largest_upload)
        stack.callback(blocks.close, verbose=False)
        if shared:
            print(f"User: {launcher.USER}\nPassword: {'as in WORKBENCH_PASSWORD' if given else password}")
        if share:
            print(f"Share link: {blocks.share_url or 'none, as the tunnel could not be opened'}")
        print(f"{frame.TITLE} is at {address}  Ctrl-C closes it{'' if is_demo else '; runs go on'}.", flush=True)
        if not (arguments.no_browser or in_space):
            webbrowser.open(address)
        yield blocks


def _check(arguments: argparse.Namespace, is_demo: bool) -> None:
    if arguments.port is not None and not 0 < arguments.port < 65536:
        raise InputError("--port", f"{arguments.port} is not a port", "Give a number from 1 to 65535.")
    if arguments.demo_model and not is_demo:
        raise InputError("--demo-model", "is for the demo", "Add --demo.")
    if is_demo and any(getattr(arguments, f"allow_{name}") for name in _ALLOWANCES):
        raise InputError("--demo", "its limits can't be lifted", "Drop the --allow flags, or use --share instead.")


def _confine(folder: Path, allowed: dict[str, bool]) -> None:
    """What visitors may not use is taken from the process, so that no handler or library can use it for them."""
    os.environ["GRADIO_TEMP_DIR"] = str(folder / "files")  # by default, all Gradio apps serve one folder
    hidden = list(_GRADIO_OPENINGS)
    if not allowed["code"]:
        os.environ[model_code.FORBIDDEN] = "1"
    if not allowed["hub_login"]:
        hidden += TOKEN_VARIABLES
        os.environ |= {"HF_TOKEN_PATH": str(folder / "no-token"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    for name in hidden:
        os.environ.pop(name, None)


def _app(allowed: dict[str, bool], shared: bool) -> Any:
    from tabs import launcher
    from tabs.server.access import Access
    from workbench.runs import queue

    queue.wake()
    return launcher.build(Access(**allowed, owner=not shared))


def _demo(model: str, folder: Path, stack: ExitStack) -> Any:
    from tabs import launcher
    from workbench.demo.service import Demo

    os.environ["WORKBENCH_HOME"] = str(folder / "home")
    model_folder(model)  # so that no visitor waits for the download, or meets a mistake in the name
    return launcher.build_demo(stack.enter_context(closing(Demo(model, folder, Limits()))))
