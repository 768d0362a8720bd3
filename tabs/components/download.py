"""Handing the browser a file that a job has just written."""

import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr

from tabs import compat

_START = "href => { if (href) Object.assign(document.createElement('a'), {href, download: ''}).click(); }"


class Download:
    """Give `folder` to the job as an input, and `outputs` as outputs. Each file replaces the session's last one."""

    def __init__(self) -> None:
        self.folder = gr.State(None)  # a TemporaryDirectory, which goes with the session
        self._address = gr.Textbox(visible="hidden", container=False)
        self._address.change(None, self._address, js=_START)
        self.outputs = [self.folder, self._address]

    def new_file(self, shown: dict[Any, Any], name: str) -> tuple[Path, dict[Any, Any]]:
        """The path to write, and the updates that start its download."""
        if earlier := shown[self.folder]:
            earlier.cleanup()
        compat.upload_folder().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=compat.upload_folder())
        path = Path(scratch.name) / name
        return path, {self.folder: scratch, self._address: f"gradio_api/file={quote(str(path))}"}
