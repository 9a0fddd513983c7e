import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import encdb

# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "encdb", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("encdb")


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the evaluation data is not at ../shared/data")
    return folder


@pytest.fixture
def key():
    return encdb.Key.generate()


@pytest.fixture(params=["sealed", "lwe", "aspe"])
def scheme(request):
    return request.param


@pytest.fixture
def make_db(tmp_path, key):
    """Creates databases under `key`, and checks at teardown each that is still open."""
    made = []

    def make(name=None, **options):
        made.append(encdb.create(tmp_path / (name or f"{len(made)}.encdb"), key, **options))
        return made[-1]

    yield make
    for db in made:
        if not db.closed:
            with db:
                db.check()
