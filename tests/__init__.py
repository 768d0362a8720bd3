import os

THOROUGH = bool(os.environ.get("THOROUGH"))
