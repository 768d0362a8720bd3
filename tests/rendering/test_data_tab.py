import json

from playwright.sync_api import expect

from tests.browser import button, choose, open_tab, type_into, unfold
from tests.reading.test_cases import CASES
from tests.rendering.helpers import chat, questions, reply, user, write_rows
from tests.tiny import image_bytes
from workbench.data.render import Renderer
from workbench.data.sources import library

MARKUP = '<img src="x" onerror="throw 1">${1+1}'


def test_from_a_flawed_upload_to_data_that_is_ready_to_train(open_app, model, tmp_path):
    Renderer.load(model)  # spares each worker the import of transformers
    path = tmp_path / "flawed.jsonl"
    write_rows(
        path,
        [chat(user("Hi"), reply(MARKUP)), *questions(3), *questions(1), chat(user("Mail?"), reply("ada@lovelace.org"))],
    )
    path.write_text(path.read_text() + "{broken\n")
    page = open_app("Data", "Train")
    page.set_viewport_size({"width": 375, "height": 667})
    expect(button(page, "Start with a sample")).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 1280, "height": 900})
    row, summary, findings = (page.locator(f"#data-{name}") for name in ("row", "summary", "findings"))
    type_into(page, "Model", model)
    page.locator("#new-source input[type=file]").set_input_files(path)

    expect(findings).to_contain_text("flawed.jsonl, line 7")
    assert "".join(row.locator(".sheet b").all_text_contents()) == MARKUP + "<|im_end|>"
    expect(button(page, "Next: train on this")).to_be_disabled()
    expect(page.locator("#data-charts")).to_contain_text("limit 8,192")
    findings.get_by_text("Secrets and personal details").click()
    findings.get_by_role("button", name="line 6").click()
    expect(row).to_contain_text("ada@lovelace.org")
    button(page, "Previous row").click()
    expect(row).to_contain_text("line 5")

    for fix in ("Skip bad rows (1)", "Remove duplicates (1)", "Redact secrets (1)"):
        button(page, fix).click()
        expect(button(page, fix)).to_be_hidden()
    expect(summary).to_contain_text("Examples to train on5")
    expect(findings).to_contain_text("Secrets: none found. A scan can miss some.")
    expect(summary).to_contain_text("Rows after cleaning5")

    button(page, "Next: train on this").click()
    unfold(page, "Command and config file")
    expect(page.locator("#train")).to_contain_text("flawed")
    open_tab(page, "Data")
    page.reload()
    expect(summary).to_contain_text("Examples to train on5")
    unfold(page, "Keep or remove a dataset")
    page.get_by_label("Name for the copy").fill("clean")
    button(page, "Keep a copy").click()
    expect(page.get_by_text("Kept as clean.")).to_be_visible()
    expect(button(page, "Next: train on this")).to_be_visible()
    unfold(page, "What is trained")
    page.locator("#data").get_by_label("Max length").fill("500")  # not yet read, as the field still has the focus
    for outdated in (summary, row, button(page, "Next: train on this"), page.get_by_text("Kept as clean.")):
        expect(outdated).to_be_hidden()

    page.get_by_role("tab", name="Paste").click()
    page.get_by_label("Rows, a table or plain text").fill(json.dumps({"eins": "Wo?", "zwei": "In Köln."}))
    button(page, "Use this text").click()
    expect(findings).to_contain_text("under “Columns”")
    choose(page, "Prompt column", "eins")
    choose(page, "Response column", "zwei")
    expect(summary).to_contain_text("Examples to train on1")
    expect(row).to_contain_text("In Köln.<|im_end|>")


def test_each_source_of_a_mix_has_its_own_columns_and_the_next_upload_has_none(open_app, model):
    Renderer.load(model)
    library.add_text("french", json.dumps({"un": "Où?", "deux": "Ici."}))
    page = open_app("Data")
    summary = page.locator("#data-summary")
    type_into(page, "Model", model)
    page.locator("#new-source input[type=file]").set_input_files(CASES / "wrapped.xlsx")
    choose(page, "Prompt column", "Customer question")
    choose(page, "Response column", "Agent reply")
    expect(summary).to_contain_text("Rows12")

    choose(page, "Data", "french")
    expect(summary).to_contain_text("french gives no usable row")
    button(page, "Skip bad rows (1)").click()
    expect(button(page, "Skip bad rows (1)")).to_be_hidden()
    expect(button(page, "Next: train on this")).to_be_disabled()
    choose(page, "Columns of", "french")
    expect(page.get_by_label("Prompt column")).to_have_value("detect")
    choose(page, "Prompt column", "un")
    choose(page, "Response column", "deux")
    expect(summary).to_contain_text("Rows13")
    expect(button(page, "Next: train on this")).to_be_enabled()

    page.locator("#new-source input[type=file]").set_input_files(CASES / "triage.jsonl")
    expect(summary).to_contain_text("Rows20")
    page.locator("#data-charts").get_by_text("Labels").click()
    expect(page.locator("#data-charts")).to_contain_text("billing")
    expect(page.locator("#data-findings")).to_contain_text("No problem or duplicate was found.")


def test_uploaded_images_show_with_their_cost_at_the_chosen_size(open_app, models, tmp_path):
    Renderer.load(models["qwen3_vl"])
    page = open_app("Data")
    row, summary = (page.locator(f"#data-{name}") for name in ("row", "summary"))
    type_into(page, "Model", models["qwen3_vl"])
    (tmp_path / "a.png").write_bytes(image_bytes(size=(64, 32)))
    (tmp_path / "metadata.csv").write_text("file_name,caption\na.png,Noise\n")
    page.locator("#new-source input[type=file]").set_input_files([tmp_path / "a.png", tmp_path / "metadata.csv"])
    expect(row.locator(".images")).to_contain_text("32 tokens")
    assert row.locator("img").evaluate("async image => (await image.decode(), image.naturalWidth)") == 64
    unfold(page, "What is trained")
    size = page.locator("#data").get_by_label("Image size")
    size.fill("32")
    size.press("Enter")
    expect(row.locator(".images")).to_contain_text("read as 32 × 16")
    expect(summary).to_contain_text("Image tokens8")

    choose(page, "Data", "team-badges")
    expect(summary).to_contain_text("Images33")
