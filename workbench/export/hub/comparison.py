"""A comparison on the Hub, with all that is needed to check it."""

import tempfile
from pathlib import Path

from workbench.errors import InputError
from workbench.export.hub.upload import Destination, upload_folder
from workbench.progress import OnProgress, ignore
from workbench.runs.studies.compare import Comparison
from workbench.runs.studies.compare_report import make_report

_FRONT_MATTER = "---\ntags:\n- finetune-workbench\n- comparison\n---\n\n"
_CONTENTS = "\nEach cell's folder holds its settings, metrics, log and trained weights.\n"


def push_comparison(
    comparison: Comparison, destination: Destination, token: str | None = None, on_progress: OnProgress = ignore
) -> str:
    """Returns the repository's address."""
    if (state := comparison.state()) != "finished":
        raise InputError(comparison.name, f"is {state}", "Let it finish first.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / comparison.name
        folder.mkdir()
        make_report(comparison).write(folder)
        report = folder / "report.md"
        (folder / "README.md").write_text(_FRONT_MATTER + report.read_text("utf-8") + _CONTENTS, "utf-8")
        report.unlink()
        for cell in comparison.cells():
            if run := comparison.run(cell):
                kept = (run.path / "config.json", run.metrics_journal.path, run.log_path, *run.result_folder.glob("*"))
                for file in filter(Path.is_file, kept):
                    _link(file, folder / cell.label / file.relative_to(run.path))
        return upload_folder(folder, destination, token=token, on_progress=on_progress)


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(file)
