import argparse
import json
import logging
import tempfile
from pathlib import Path

from workbench.cli.flags import add_settings, given_settings
from workbench.config.data import DataConfig
from workbench.config.settings import describe, flag
from workbench.config.source import SourceConfig
from workbench.errors import InputError
from workbench.export.hub import publishing
from workbench.export.hub.upload import Destination, owners
from workbench.export.record import ExportConfig, exports_folder, is_export
from workbench.progress import OnProgress
from workbench.terminal import ProgressBar
from workbench.units import size

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="A run, which is exported first, or an export's folder.")
    parser.add_argument("--card", metavar="FILE", type=Path, help="A README in place of the one that is written.")
    parser.add_argument("--preview", action="store_true", help="Show the files, findings and card; upload nothing.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, Destination)
    add_settings(parser, ExportConfig)
    add_settings(parser, DataConfig, only=("data", "redact", "dedupe", "skip_bad_rows", *describe(SourceConfig)))


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.run) == ("data" in arguments):
        raise InputError("workbench push", "it uploads a run or a dataset", "Give either RUN or --data SOURCE.")
    card = publishing.read_card(arguments.card) if arguments.card else None
    destination = None if arguments.preview else Destination(**given_settings(arguments, Destination))
    if destination:
        owners()  # a bad token should show before a long export, not after it
    exports_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=exports_folder()) as scratch, ProgressBar() as on_progress:
        folder = _folder(arguments, Path(scratch, "upload"), on_progress)
        if destination:
            address = publishing.publish(folder, destination, card, on_progress=on_progress)
            print(json.dumps({"url": address, "private": not destination.public}) if arguments.json else address)
            return
        seen = publishing.preview(folder, card, on_progress)
    lines = [f"{size(amount):>9}  {name}" for name, amount in seen.files.items()]
    lines += [f"Found in {finding}" for finding in seen.findings]
    print(json.dumps(vars(seen)) if arguments.json else "\n".join([*lines, "", seen.card]))


def _folder(arguments: argparse.Namespace, scratch: Path, on_progress: OnProgress) -> Path:
    chosen, of_data = given_settings(arguments, ExportConfig), given_settings(arguments, DataConfig)
    exported = arguments.run and is_export(Path(arguments.run).expanduser())
    if chosen and (exported or not arguments.run):
        raise InputError(flag(min(chosen)), "applies only to a run", "Drop it, or give the run.")
    if arguments.run and of_data:
        raise InputError(flag(min(of_data)), "applies only to a dataset", "Drop it, or give --data instead.")
    if not arguments.run:
        return publishing.write_data(DataConfig(**of_data), scratch, on_progress)
    if exported:
        return Path(arguments.run).expanduser()
    from workbench.export.writing import export_in_turn

    result = export_in_turn(arguments.run, ExportConfig(**chosen), scratch, on_progress)
    log.info("%s", result.verdict)
    return result.folder
