from tests.remote.fixtures import cleanup, fresh, no_ambient_credentials  # noqa: F401
