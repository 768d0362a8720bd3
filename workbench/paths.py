"""Where things live."""

import os
from pathlib import Path

import platformdirs

DISTRIBUTION = "finetune-workbench"
_PACKAGE = Path(__file__).parent
# The wheel holds the assets inside the package, a checkout beside it.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"


def home() -> Path:
    """The folder for runs, imported datasets and caches. It may not exist yet."""
    chosen = os.environ.get("WORKBENCH_HOME") or platformdirs.user_data_dir("finetune-workbench", appauthor=False)
    return Path(chosen).expanduser().absolute()
