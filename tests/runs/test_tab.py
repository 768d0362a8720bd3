import json
import re

import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from playwright.sync_api import expect

from tabs.server.access import Access
from tests.browser import button, open_tab, unfold
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run, all_runs
from workbench.runs.studies.compare import Comparison, Grid
from workbench.runs.studies.sweep import Sweep


def row(page, name):
    return page.locator("#runs-table tbody tr").filter(has=page.get_by_role("cell", name=name, exact=True))


def test_runs_are_compared_resumed_renamed_deleted_and_cloned(config, forked_queue, open_app):
    train_in_process(Run.create(config, name="done"))
    killed = Run.create(config.replace(rank=8, data="tool-calls"), name="cut-short")
    train_in_process(killed, [lambda trainer, metrics: metrics["step"] == 3 and trainer.stop("Enough.")])
    killed.update_status(state="running")
    page = open_app("Runs", "Train")
    expect(row(page, "cut-short")).to_contain_text("killed")
    expect(page.locator("#runs-notes")).to_contain_text("The process was killed")

    row(page, "done").click()
    expect(page.locator("#runs-settings")).to_contain_text(re.compile(r"rank\s*8\s*4"))
    charts = [
        json.loads(chart.get_attribute("data-chart")) for chart in page.locator("#runs-curves [data-chart]").all()
    ]
    assert [chart["title"] for chart in charts] == ["Loss", "Validation loss", "Tokens a second", "Peak memory, GiB"]
    assert [(name, len(points)) for name, points in charts[0]["curves"]] == [("cut-short", 3), ("done", 6)]

    button(page, "Resume").click()
    expect(row(page, "cut-short")).to_contain_text("finished")
    row(page, "cut-short").click()
    button(page, "Rename").click()
    page.get_by_label("New name").fill("kept")
    button(page, "Save the name").click()
    expect(row(page, "kept")).to_contain_text("●")

    button(page, "Delete").click()
    expect(page.get_by_text("Delete kept, with all checkpoints")).to_be_visible()
    assert len(all_runs()) == 2
    button(page, "Delete for good").click()
    expect(row(page, "kept")).to_have_count(0)
    assert [run.name for run in all_runs()] == ["cut-short"]

    row(page, "cut-short").click()
    button(page, "Clone").click()
    expect(page.locator("#verdict")).to_contain_text("16,384 parameters")


def test_a_sweep_and_a_comparison_start_from_the_train_tabs_settings(config, forked_queue, open_app, hub):
    Run.create(config, name="template")
    page = open_app("Runs", "Train")
    button(page, "Clone").click()
    expect(page.locator("#verdict")).to_contain_text("8,192 parameters")
    open_tab(page, "Runs")

    page.get_by_role("tab", name="Sweep", exact=True).click()
    page.get_by_label("Trials").fill("2")
    page.get_by_label("Trial steps").fill("2")
    button(page, "Start the sweep").click()
    expect(page.locator("#sweep")).to_contain_text("sweep-1 is finished")
    button(page, "Train the best in full").click()
    expect(page.locator("#run-state")).to_contain_text("Finished after 6 steps")
    assert all_runs()[0].config.lr == Sweep.find("sweep-1").best().settings["lr"]

    open_tab(page, "Runs")
    page.get_by_role("tab", name="Compare", exact=True).click()
    for label, option in (("Engine", config.engine), ("Bits", "none")):
        page.locator("#runs").get_by_label(label, exact=True).click()
        page.get_by_role("option", name=option).click()
        page.keyboard.press("Escape")
    button(page, "Start the comparison").click()
    expect(page.locator("#comparison img")).to_be_visible()
    assert [cell.label for cell in Comparison.find("comparison-1").cells()] == [config.engine]
    unfold(page, "Push it to the Hub, with its adapters and logs")
    page.get_by_label("Repository").fill("ada/compared")
    button(page, "Push the comparison").click()
    expect(page.locator("#comparison-pushed")).to_contain_text("ada/compared")
    assert "report.json" in hub.repos["ada/compared"].files


def test_a_visitor_gets_neither_paths_nor_the_dashboard_nor_the_owners_token(config, serve, hub, tmp_path):
    outside = Run.create(config, out=tmp_path / "outside")
    Comparison.create(config, Grid(), "theirs")
    visitor = Access(paths=False, code=False, hub_login=False)
    client = Client(serve("Runs", access=visitor), verbose=False, analytics_enabled=False)
    attempts = {
        "/resume_runs": ([[str(outside.path)]], "opens no path"),
        "/start_comparison": ([[], config.model, [], "", ""], "opens no path"),
        "/trackio": ([], "own machine"),
        "/sync_trackio": (["ada/curves", False, ""], "its owner"),
        "/push_comparison": (["theirs", "", "ada/x", False, False, False], "its owner"),
    }
    for name, (arguments, refusal) in attempts.items():
        with pytest.raises(AppError, match=refusal):
            client.predict(*arguments, api_name=name)
    assert outside.status().state == "new" and not hub.repos
