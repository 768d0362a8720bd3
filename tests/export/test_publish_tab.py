import re
import shutil

from playwright.sync_api import expect

from tests.browser import button, choose, open_tab
from tests.hub import TOKEN, Repo
from tests.page.audit import audit
from workbench.runs.store.folder import Run, runs_folder


def test_export_edit_and_push(trained, hub, open_app, workbench_home, monkeypatch):
    shutil.copytree(trained().path, runs_folder() / "first")
    hub.repos["lab/tuned"] = Repo(private=True, files={"README.md": b"old"})
    monkeypatch.setenv("HF_TOKEN", "expired")
    page = open_app("Publish", "Evaluate")
    status, push = page.locator("#publish-status"), page.get_by_role("button", name="Push to the Hub")

    page.get_by_label("Repository").first.fill("tuned")
    push.click()
    expect(status).to_contain_text("the Hub does not accept it")

    page.get_by_role("button", name="Export and verify").click()
    expect(page.locator("#publish-report")).to_contain_text("PEFT: verified, 100% of the fine-tune kept")
    expect(page.locator("#publish-report")).to_contain_text("adapter_model.safetensors")
    card = page.get_by_label("Card")
    card.fill(card.input_value() + "\nMy own words.")
    page.get_by_label("Hub token").fill(TOKEN)
    page.get_by_role("button", name="List my organizations").click()
    expect(page.get_by_label("Owner", exact=True)).to_have_value("ada")
    choose(page, "Owner", "lab")
    push.click()
    expect(status).to_contain_text("would overwrite README.md. Turn on “Overwrite”")

    button(page, "Turn on “Overwrite”").click()
    expect(page.get_by_label("Overwrite")).to_be_checked()
    push.click()
    expect(status).to_contain_text(f"Published privately at {hub.url}/lab/tuned")
    assert hub.repos["lab/tuned"].files["README.md"].endswith(b"My own words.")
    assert not any(TOKEN.encode() in file.read_bytes() for file in workbench_home.rglob("*") if file.is_file())

    choose(page, "Format", "mlx-lm")
    expect(status).to_be_hidden()
    expect(page.locator("#publish-report")).to_be_hidden()
    page.get_by_label("Verify").uncheck()
    button(page, "Export and verify").click()
    expect(page.get_by_text("Your edited card is kept")).to_be_visible()
    assert card.input_value().endswith("My own words.")
    button(page, "Use the new card instead").click()
    expect(card).to_have_value(re.compile("mlx_lm"))
    open_tab(page, "Evaluate")
    Run.find("first").update_status(message="Trained further.")
    open_tab(page, "Publish")
    expect(page.locator("#publish-report")).to_be_hidden()

    page.get_by_label("A dataset").check()
    choose(page, "Dataset", "pirate-chat")
    page.get_by_label("Repository").first.fill("ada/pirates")
    open_tab(page, "Evaluate")
    open_tab(page, "Publish")  # which keeps the choice
    push.click()
    expect(status).to_contain_text("Look them over")
    assert "datasets/ada/pirates" not in hub.repos
    push.click()
    expect(status).to_contain_text("datasets/ada/pirates")
    assert b"Arr, matey!" in hub.repos["datasets/ada/pirates"].files["train.jsonl"]
    audit(page)
