"""Imports point one way."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch", "mlx", "mlx_lm", "mlx_vlm", "peft", "bitsandbytes"}
ORDER = ["replies", "data", "engines", "training", "runs"]
USERS = ["inference", "agents", "teacher", "synthesis", "review", "evaluation", "export", "cli"]  # of all those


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


def test_every_function_that_is_named_for_a_subprocess_exists():
    """The page names them as "module:function", since importing them would load their libraries into its process."""
    sources = [path.read_text() for top in ("workbench", "tabs") for path in (ROOT / top).rglob("*.py")]
    named = {found for source in sources for found in re.findall(r'(?<!f)"(workbench\.[\w.]+):(\w+)"', source)}
    assert len(named) > 10
    for module, name in named:
        path = ROOT / module.replace(".", "/")
        tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())
        assert name in [getattr(node, "name", None) for node in tree.body], f"{module}:{name}"
