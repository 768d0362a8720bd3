from tests.engines.conftest import family_model  # noqa: F401
