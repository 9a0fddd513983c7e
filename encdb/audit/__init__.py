"""Measures what each scheme gives away, by attacking throwaway databases of the user's own sample."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from encdb.audit.attacks import chance, grouping
from encdb.audit.findings import Finding, table
from encdb.audit.photos import scrambled_findings
from encdb.audit.sample import LEAST_ROWS, Labels, load
from encdb.audit.schemes import scheme_findings
from encdb.crypto.keys import SCHEMES
from encdb.extractors import Extractor
from encdb.inputs import whole_number
from encdb.paths import StrPath

__all__ = ["Finding", "audit", "table"]

MOST_ROWS = 50_000


def audit(
    sample: StrPath | np.ndarray,
    *,
    labels: Labels = None,
    extractor: str | Extractor = "dinov2",
    known: int | None = None,
    epsilon: float = 8.0,
    limit: int = 2000,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> list[Finding]:
    """Attack every scheme on up to `limit` rows of `sample`: a folder of photos, a .npy file or an (n, dim) array.

    Categories come from `labels`, else from subfolders, else from clustering the plain vectors. `labels` is a
    sequence or a file: `photo,class` rows for photos, and one label a line, or .npy, for vectors. The attacker
    knows `known` of the vectors, by default half. The databases are sealed under keys that are never stored.
    """
    limit = whole_number(limit, "limit", MOST_ROWS, least=LEAST_ROWS)
    if known is not None:
        known = whole_number(known, "known", least=2)
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and above 0, not {epsilon}")
    report = progress or (lambda text: None)
    rows = load(sample, labels, extractor, limit, np.random.default_rng(seed), report)
    known = known or len(rows.vectors) // 2
    if known > len(rows.vectors) - 10:
        raise ValueError(f"known={known} leaves under 10 of the sample's {len(rows.vectors)} rows to recover")
    share = grouping(rows.vectors, rows.labels)
    findings = [Finding("no encryption", "anyone", "grouping by plain vectors", share, chance(rows.labels))]
    with tempfile.TemporaryDirectory(prefix="encdb-audit-") as folder:
        for scheme in SCHEMES:
            report(f"attacking {scheme}")
            findings += scheme_findings(Path(folder), scheme, rows, known, epsilon)
    if rows.photos is not None:
        report("attacking the scrambled photos")
        findings += scrambled_findings(rows.photos, rows.labels)
    return findings
