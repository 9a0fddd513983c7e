"""One scheme's throwaway database, attacked from each observer's place."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from encdb.audit import views
from encdb.audit.attacks import chance, grouping, recovery, whiten
from encdb.audit.findings import HOST, THIEF, Finding
from encdb.audit.sample import Sample
from encdb.crypto.keys import Key
from encdb.database import create

# Each watched query opens the database anew, so they are few, and drawn from few categories.
_WATCHED, _WATCHED_IN_A_CATEGORY = 300, 30


def scheme_findings(folder: Path, scheme: str, sample: Sample, known: int, epsilon: float) -> Iterator[Finding]:
    key, location, vectors, labels = Key.generate(), folder / scheme, sample.vectors, sample.labels

    def attack(observer: str, rows: np.ndarray) -> Iterator[Finding]:
        # Whitening undoes any key matrix, but needs more rows than columns; an attacker takes whichever works.
        share = max(grouping(rows, labels), grouping(whiten(rows), labels))
        yield Finding(scheme, observer, "grouping by ciphertexts", share, chance(labels))
        yield Finding(scheme, observer, f"recovery from {known:,} known vectors", recovery(rows, vectors, known), 0)

    with create(location, key, dim=vectors.shape[1], scheme=scheme, epsilon=epsilon) as db:
        db.insert(range(len(vectors)), vectors)
        snapshot = db._known
        yield from attack(THIEF, views.stolen_rows(snapshot))
        members = (np.flatnonzero(labels == each)[:_WATCHED_IN_A_CATEGORY] for each in np.argsort(-np.bincount(labels)))
        watched = np.concatenate(list(members))[:_WATCHED]
        share = grouping(views.block_reads(location, key, vectors[watched]), labels[watched])
        yield Finding(scheme, HOST, "grouping of queries by the blocks read", share, chance(labels[watched]))
        if snapshot.settings.hosted:
            seen = views.host_view(location, db.trapdoor(vectors[0]), views.rows_of_ids(snapshot))
            yield from attack(HOST, seen.ciphertexts)
            yield Finding(scheme, HOST, "grouping by hash codes", grouping(seen.codes, labels), chance(labels))
            yield Finding(scheme, HOST, "epsilon of a whole hash code", epsilon * snapshot.settings.host_bits, None)
