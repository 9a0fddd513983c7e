from tests.remote.fixtures import cleanup, fresh, no_ambient_credentials, place, proxy, remote, seaweed  # noqa: F401
