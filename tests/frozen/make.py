"""Writes the frozen databases of the present format: `python -m tests.frozen.make`.

Run it once for each new format, and keep the folders of the old ones. The data is made up, and the keys are public.
"""

from pathlib import Path

import numpy as np

import encdb
from encdb.engine.root import FORMAT

PASSPHRASE = "frozen"
METRICS = {"sealed": "cosine", "lwe": "l2", "aspe": "ip"}
DIM, COUNT, DELETED = 5, 70, (3, 66)


def records(scheme):
    """(id, vector, metadata, image) by integer arithmetic, which gives the same on every machine."""
    for n in range(COUNT):
        vector = np.float32([pow(7 + axis, n + 11, 1009) - 504 for axis in range(DIM)]) / 64
        yield n - 1 if scheme == "lwe" else f"é{n}", vector, {"n": n}, b"image %d" % n if n % 30 == 1 else None


def main():
    for scheme, metric in METRICS.items():
        folder = Path(__file__).parent / f"format-{FORMAT}" / scheme
        key, rows = encdb.Key.generate(), list(records(scheme))
        with encdb.create(folder, key, dim=DIM, metric=metric, scheme=scheme, leaf_size=16) as db:
            for part in (rows[:50], rows[50:69], rows[69:]):  # these end up in pages, in the log and in the root
                ids, vectors, metadata, images = zip(*part, strict=True)
                db.insert(ids, vectors, images, metadata)
                if len(db) == 50:
                    db.compact()
            db.delete([rows[n][0] for n in DELETED])
            db._owner.store.compact()  # shrinks the file and leaves the tables as they are
        for lock in folder.glob("*lock*"):
            lock.unlink()
        key.save(folder.with_suffix(".key"), PASSPHRASE)


if __name__ == "__main__":
    main()
