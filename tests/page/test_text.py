"""Whatever a run, its model or its data is called, the page shows it as text."""

from playwright.sync_api import expect

from tests.browser import button, open_tab
from workbench.config.train import TrainConfig
from workbench.runs.store.folder import Run

# Markup, Markdown, and the two kinds of template that gr.HTML knows.
MARKUP = "<img class=injected src=x> ![a](x) ${1+1} {{value}}"
MARKER = '__i18n__{"key": "\\u003cimg class=injected\\u003e"}'  # Gradio replaces this by its key


def test_names_and_messages_stay_text_on_every_tab(open_app, hub, tmp_path):
    run = Run.create(TrainConfig(model=MARKUP, data=(MARKUP,)), out=tmp_path / MARKUP)
    assert run.name == MARKUP
    run.metrics_journal.append({"step": 1, "loss": 1, "tokens": 9, "seconds": 1, "peak_memory": 1})
    run.samples_journal.append({"step": 1, "prompt": MARKUP, "reply": MARKER})
    run.log_path.write_text(MARKUP)
    run.update_status(state="failed", message=MARKUP)
    page = open_app("Train", "Runs", "Chat", "Evaluate", "Publish")

    def shows_text(*places):
        for place in places:
            expect(page.locator(place).last).to_contain_text(MARKUP)
        assert page.locator(".injected, img[src=x]").count() == 0

    shows_text("#run-state", "#run-log", "#run-replies")
    expect(page.locator("#run-replies")).to_contain_text(MARKER)
    open_tab(page, "Runs")
    shows_text("#runs-table", "#runs-notes", "#runs-curves")
    open_tab(page, "Evaluate")
    button(page, "Evaluate").click()
    shows_text("#evaluate-status .error")
    open_tab(page, "Publish")
    button(page, "Export and verify").click()
    shows_text("#publish-status .error")
    open_tab(page, "Chat")
    page.get_by_role("textbox", name="Message").fill(MARKUP)
    button(page, "Send").click()
    shows_text(".toast-message-text")

    # Even markup that did get through could load nothing from another server.
    load = "src => new Promise(done => Object.assign(new Image(), {src, onload: done, onerror: done}))"
    page.evaluate(load, f"{hub.url}/image.png")
    assert "/image.png" not in hub.requests
