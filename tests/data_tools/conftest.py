from tests.data.conftest import own_cache  # noqa: F401
