from tests.taught import sighted, taught  # noqa: F401
