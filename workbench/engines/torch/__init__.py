"""The PyTorch engine: transformers' modules, run by our own loop over their layers.

What is set here must be set before PyTorch first allocates memory on a device.
"""

import os
from pathlib import Path

# Huge pages for large tensors take a tenth or more off a step on a CPU. PyTorch reads this at its first allocation.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# On a CPU, oneDNN keeps a kernel for each shape of a bf16 product, and each step has new shapes. At their default of
# 1,024, its two caches grow by gigabytes. These still hold the shapes that a step's layers share.
for cache_capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(cache_capacity, "64")

# macOS 26 ends GPU work that runs long while the display is on ("Impacting Interactivity"), unless this is set.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
# Above this share of what Metal grants, MPS frees cached buffers. Its default is 1.4, and no limit may lie below it.
os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.7")
# A plan fills an NVIDIA card with tensors of many sizes, and fixed segments would leave holes between them.
if "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
