"""A result shows only while its inputs are those that it was computed from, however late it arrives."""

import threading

import gradio as gr
from playwright.sync_api import expect

from tabs import launcher
from tabs.components import views
from tabs.components.jobs import Job
from tabs.components.results import Result
from tests.browser import button


def test_results_follow_their_inputs(browser_page, request):
    may_answer, asked = threading.Event(), threading.Event()

    def work(call, text):
        asked.set()
        may_answer.wait()
        return {job.status: views.note(f"Measured {text}")}

    def review(text):
        return {verdict: f"Reviewed {text}"} | live.stamp({field: text})

    with gr.Blocks() as blocks, gr.Column(elem_id="tabs"):
        field, start = gr.Textbox("one", label="Field"), gr.Button("Measure")
        job = Job()
        job.on(start.click, work, [field])
        with Result(keeps_space=True) as live:
            verdict = gr.HTML()
        live.belongs_to([field])
        live.keep_current(review, [verdict], also_at=blocks.load)
    page = browser_page
    page.goto(launcher.launch(blocks))
    request.addfinalizer(lambda: blocks.close(verbose=False))
    typed, measured = page.get_by_label("Field"), page.get_by_text("Measured one")

    button(page, "Measure").click()
    expect(button(page, "Cancel")).to_be_visible()
    assert asked.is_set()
    typed.fill("two")
    may_answer.set()
    expect(measured).to_be_attached()
    expect(measured).to_be_hidden()
    typed.fill("one")
    expect(measured).to_be_visible()

    typed.press_sequentially(" and many more")
    expect(page.get_by_text("Reviewed one and many more")).to_be_visible()
    expect(measured).to_be_hidden()
