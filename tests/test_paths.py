import pytest

from encdb.extractors import build
from encdb.ingest import add
from tests.photos import Swatch, photo
from tests.processes import in_child, obey_file_modes


def test_a_path_that_may_not_be_read_is_not_called_absent(tmp_path, key, make_db):
    db, closed = make_db(extractor=Swatch()), tmp_path / "closed"
    (closed / "inner").mkdir(parents=True)

    def use():
        obey_file_modes()
        for attempt in (
            lambda: key.save(closed / "inner" / "my.key", passphrase=None),
            lambda: add(db, closed / "inner"),
            lambda: build("dinov2", weights=closed).features([photo(0)]),
        ):
            with pytest.raises(PermissionError):
                attempt()

    closed.chmod(0)
    try:
        in_child(use)
    finally:
        closed.chmod(0o700)
