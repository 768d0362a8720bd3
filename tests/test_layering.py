"""Imports point one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch", "mlx", "mlx_lm", "mlx_vlm", "peft", "bitsandbytes"}
ORDER = ["data", "replies", "engines", "training", "runs"]
USERS = ["inference", "evaluation", "export", "cli"]  # of all those


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(ROOT), (start + one.name).split(".")) for one in node.names)


def test_only_the_engines_import_a_framework():
    found = {path.parts[:2] for top in ("workbench", "tabs") for path, name in imports(top) if name[0] in FRAMEWORKS}
    assert found == {("workbench", "engines")}


def test_the_core_does_not_import_the_page():
    assert {str(path) for path, name in imports("workbench") if name[0] in ("gradio", "tabs")} == {
        "workbench/cli/ui.py"
    }


def test_no_layer_imports_one_above_it():
    for place, layer in enumerate(ORDER):
        above = [["workbench", name] for name in [*ORDER[place + 1 :], *USERS]]
        assert not [(path, name) for path, name in imports(f"workbench/{layer}") if name[:2] in above]
