import pytest

from tests import model


@pytest.mark.parametrize(
    ("backend", "scheme"), [("lmdb", "aspe"), ("http", "sealed"), ("http", "lwe"), ("s3", "sealed"), ("s3", "aspe")]
)
def test_random_operations_match_the_model(fresh, backend, scheme):
    def location():
        place = fresh(backend)
        return place.location, place.options

    model.run(location, scheme, examples=3, steps=25)
