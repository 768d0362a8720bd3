"""The PyTorch engine: transformers' modules, run by our own loop over their layers."""

import os
from pathlib import Path

# Huge pages for large tensors take a tenth or more off a step on a CPU. PyTorch reads this at its first allocation.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
