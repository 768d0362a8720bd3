"""Messages in the page name fields, and offer as buttons the fixes that they state exactly."""

import ast
import re
from pathlib import Path

import pytest

from tabs import compat, launcher
from tabs.components.wording import exact_fixes, reword
from tabs.server.access import Access

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("message", "reworded", "changes"),
    [
        ("--repo: '' is wrong.", "“Repository”: '' is wrong.", []),
        ("To go on, add --skip-bad-rows.", "To go on, turn on “Skip bad rows”.", [{"skip_bad_rows": True}]),
        ("Or add --no-verify to export.", "Or turn off “Verify” to export.", [{"verify": False}]),
        ("Drop --public, or go.", "Turn off “Public”, or go.", [{"public": False}]),
        ("Train them with --objective dpo.", "Train them with “Objective” set to dpo.", [{"objective": "dpo"}]),
        ("Lower --max-length, add --bits 4.", "Lower “Max length”, set “Bits” to 4.", [{"bits": 4}]),
        (
            "Drop --bits and use --method lora.",
            "Clear “Bits” and set “Method” to lora.",
            [{"bits": None}, {"method": "lora"}],
        ),
        ("--layers: too many. Give 28 or less.", "“Layers”: too many. Give 28 or less.", [{"layers": 28}]),
        ("--rope-scaling: no use. Drop it.", "“RoPE scaling”: no use. Drop it.", [{"rope_scaling": None}]),
        ("Give --data with answers.", "Give “Data” with answers.", []),
        ("Give --chat-template plain.", "Set “Chat template” to plain.", [{"chat_template": "plain"}]),
        (
            "'--rank 4' is odd. Run `workbench train --rank 4`.",
            "'--rank 4' is odd. Run `workbench train --rank 4`.",
            [],
        ),
    ],
)
def test_flags_become_fields_and_exact_fixes_become_changes(message, reworded, changes, app_is_built):
    assert reword(message) == reworded
    assert [fix.changes for fix in exact_fixes(message)] == changes


@pytest.fixture(scope="module")
def app_is_built():
    """Which imports every group of settings that has a form."""
    launcher.build(Access())


def test_no_message_of_the_library_keeps_a_flag(app_is_built):
    """Except those of commands that the page doesn't have, and those that only the app's owner can give."""
    only_in_a_terminal = {"--allow-code", "--host", "--port", "--base"}
    packages = ("config", "data", "engines", "evaluation", "export", "models", "runs", "training")
    left = set()
    for path in (path for package in packages for path in (ROOT / "workbench" / package).rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and ast.unparse(call.func) in ("InputError", "Failure", "BadRow", "notice"):
                for text in (node.value for node in ast.walk(call) if isinstance(node, ast.Constant)):
                    prose = re.sub(r"`[^`]*`", "", reword(str(text)))
                    left |= {(flag, path.name) for flag in re.findall(r"--[a-z][a-z-]+", prose)}
    assert {(flag, file) for flag, file in left if flag not in only_in_a_terminal} == set()


def test_temporary_folders_are_left_out():
    upload = compat.upload_folder() / ("3f" * 32) / "held out.jsonl"
    assert reword(f"{upload}, line 3: is broken.") == "held out.jsonl, line 3: is broken."
    assert reword("/data/exports/.partial-1a2b3c4d/model.gguf is cut.") == "model.gguf is cut."
    assert reword("/data/mine.jsonl: is empty.") == "/data/mine.jsonl: is empty."
