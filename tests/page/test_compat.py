"""What the page takes from Gradio beyond its documented API still does what it is taken for."""

import gradio as gr
import pytest

from tabs import compat, launcher
from tabs.server.access import Access
from workbench.errors import Failure


def test_a_gradio_that_lacks_something_fails_at_the_start(monkeypatch):
    monkeypatch.delattr(gr.utils, "get_upload_folder")
    with pytest.raises(Failure, match=r"lacks utils\.get_upload_folder.*Install the tested version"):
        launcher.build(Access())


def test_widgets_and_their_updates_are_understood(monkeypatch, tmp_path):
    with gr.Blocks() as blocks:
        first, second = gr.Textbox(label="First"), gr.Dropdown()
    first.label = "translated"
    assert compat.built_label(first) == "First"
    assert compat.widget_id(first) != compat.widget_id(second) and {first, second} <= set(compat.all_widgets(blocks))
    assert compat.value_after("new", "old") == compat.value_after(gr.Dropdown(["new"], value="new"), "old") == "new"
    assert compat.value_after(gr.Dropdown(choices=["new"]), "old") == "old"
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    assert compat.upload_folder() == tmp_path
