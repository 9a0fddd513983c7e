"""Real photos, from the command line to ranked results."""

from pathlib import Path

import numpy as np
from click.testing import CliRunner

import encdb
from encdb.cli import main


def test_corel_1k_precision_in_every_scheme(data, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), env={"ENCDB_KEY": str(key_file)})
        assert result.exit_code == 0, result.output

    def precision(found):
        others = [[each for each in hits if each != query][:20] for query, hits in zip(ids, found, strict=True)]
        classes = np.array([[int(Path(each).stem) // 100 for each in row] for row in np.column_stack([ids, others])])
        return np.mean(classes[:, 1:] == classes[:, :1])

    path, key_file = tmp_path / "corel.encdb", tmp_path / "corel.key"
    run("keygen", key_file)
    run("init", path)
    run("add", path, data / "corel1k")
    for scheme in ("sealed", "lwe", "aspe"):
        run("rotate", path, tmp_path / f"{scheme}.key", "--scheme", scheme)  # spares running the model again
        key_file = tmp_path / f"{scheme}.key"
        with encdb.open(path, encdb.Key.load(key_file)) as db:
            ids = list(db)
            assert (len(ids), db.scheme) == (1000, scheme)
            assert db.get(ids[0]).image() == Path(ids[0]).read_bytes()
            trapdoors = db.trapdoors([record.vector for record in db.get_many(ids)])
            scores = [precision(db.search_many(trapdoors, k=21).ids)]
            if scheme != "sealed":
                with encdb.Host(path) as host:
                    scores.append(precision(db.decrypt(host.search_many(trapdoors, k=21), trapdoors).ids))
            print(scheme, "P@20", *scores)
            assert min(scores) >= 0.97
