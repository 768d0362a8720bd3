"""An export or a prepared dataset as one file to download."""

import shutil
import time
import zipfile
from pathlib import Path

from workbench.errors import Failure
from workbench.export.hub.privacy import outgoing_files
from workbench.progress import OnProgress, Progress, ignore


def write_archive(folder: Path, archive: Path, card: str | None = None, on_progress: OnProgress = ignore) -> None:
    """Zip what a push would upload: the folder's files without local paths, with `card` as the README.

    They lie in a folder that is named like the archive. Nothing is compressed, since weights hardly shrink.
    """
    files = outgoing_files(folder, card)
    done, total = 0, sum(file.size for file in files)
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(archive, "w") as packed:
            for file in files:
                on_progress(Progress("Packing the files", done, total))
                entry = zipfile.ZipInfo(f"{archive.stem}/{file.name}", time.localtime()[:6])
                with file.open() as source, packed.open(entry, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
                done += file.size
    except OSError as error:
        archive.unlink(missing_ok=True)
        raise Failure(f"{archive.name} could not be written ({error.strerror}). Check the free disk space.") from None
