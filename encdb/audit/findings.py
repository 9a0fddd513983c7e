"""What an audit returns."""

from collections.abc import Iterable
from dataclasses import dataclass

THIEF = "thief with the files"
HOST = "live host"


@dataclass(frozen=True)
class Finding:
    """`baseline` is what an observer who learned nothing would score, or None where that has no meaning."""

    scheme: str
    observer: str
    measure: str
    value: float
    baseline: float | None


def table(findings: Iterable[Finding]) -> tuple[list[str], list[list[str]]]:
    """A header and rows of text."""
    rows = [[f.scheme, f.observer, f.measure, _number(f.value), _number(f.baseline)] for f in findings]
    return ["Scheme", "Observer", "Measure", "Found", "Chance"], rows


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 3) + 0.0:.3f}"
