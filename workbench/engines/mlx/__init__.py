"""The MLX engine. What is set here must be set before MLX is first imported."""

import ctypes
import os
import sys


def _load_openblas() -> bool:
    """The BLAS in MLX's Linux wheels is some fifty times slower than OpenBLAS, which wins by being loaded first."""
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True


LACKS_BLAS = sys.platform == "linux" and not _load_openblas()

# macOS 26 otherwise ends long GPU work while the display is on, with "Impacting Interactivity".
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")

# On CUDA, MLX keeps a plan for each shape that it has met, and by default raises once it has met too many.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
os.environ.setdefault("MLX_CUDA_SDPA_CACHE_SIZE", "1024")
os.environ.setdefault("MLX_CUDA_SDPA_BACKWARD_CACHE_SIZE", "512")
