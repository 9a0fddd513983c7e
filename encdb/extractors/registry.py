"""Extractors by name. A spec is `NAME[:MODEL][,OPTION=VALUE...]`, such as `timm:resnet50.a1_in1k,pca=128`."""

import inspect
import os
from annotationlib import Format
from contextlib import suppress
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from encdb.errors import ExtractorError
from encdb.extractors.base import Extractor, parse_state
from encdb.extractors.reduced import Reduced

ENTRY_POINTS = "encdb.extractors"

_BUILT_IN = {
    "dinov2": "encdb.extractors.neural:Dinov2",
    "fused": "encdb.extractors.neural:Fused",
    "timm": "encdb.extractors.neural:Timm",
    "vlad-sift": "encdb.extractors.vlad:VladSift",
    "vlad-orb": "encdb.extractors.vlad:VladOrb",
    "vit-eir": "encdb.extractors.scrambled:VitEir",
    "hybrid-densenet": "encdb.extractors.scrambled:HybridDenseNet",
}


def available() -> list[str]:
    """The names of the built-in extractors and of installed plugins."""
    return sorted({*_BUILT_IN, *entry_points(group=ENTRY_POINTS).names})


def build(spec: str, **options: Any) -> Extractor:
    """The extractor that `spec` names. Keywords override its options; `pca` and `bits` work on any extractor."""
    name, written = _parse(spec)
    options = {**written, **{key: _plain(value) for key, value in options.items() if value is not None}}
    head = {key: options.pop(key) for key in ("pca", "bits") if key in options}
    plugin = _find(name)
    try:
        inspect.signature(plugin, annotation_format=Format.STRING).bind(**options)
        if plugin.__init__ is Extractor.__init__ and options:
            raise TypeError(f"got an unexpected keyword argument {next(iter(options))!r}")
    except TypeError as error:
        raise ValueError(f"bad options for the extractor {name}: {error}") from None
    extractor = plugin(**options)
    return Reduced(extractor, **head) if head else extractor


def restore(state: bytes, *, weights: str | os.PathLike[str] | None = None) -> Extractor:
    """The inverse of `Extractor.dump`. Other weights raise `ExtractorError`: at once if named, else on first use."""
    saved = parse_state(state)
    options = dict(saved["options"])
    if weights is not None:
        options["weights"] = weights
    elif options.get("weights") and not os.path.exists(options["weights"]):
        del options["weights"]  # The folder of another machine. The hub's copy is held to the same fingerprint.
    extractor = build(saved["name"], **options)
    extractor.adopt(saved)
    if weights is not None:
        extractor.verify()
    return extractor


def _parse(spec: str) -> tuple[str, dict[str, Any]]:
    if not isinstance(spec, str):
        raise TypeError(f"an extractor is a name or an Extractor, not {type(spec).__name__}")
    first, *pairs = (part.strip() for part in spec.split(","))
    name, _, model = first.partition(":")
    options: dict[str, Any] = {"model": model} if model else {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals and value):
            raise ValueError(f"expected OPTION=VALUE in the extractor {spec!r}, got {pair!r}")
        options[key] = value if key == "weights" else _literal(value)
    return name, options


def _literal(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _plain(value: Any) -> Any:
    """Paths and NumPy scalars as the built-in types that can be stored."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value


def _find(name: str) -> type[Extractor]:
    if name in _BUILT_IN:
        return resolve_name(_BUILT_IN[name])
    for point in entry_points(group=ENTRY_POINTS, name=name):
        plugin = point.load()
        if not (isinstance(plugin, type) and issubclass(plugin, Extractor) and getattr(plugin, "name", "") == name):
            raise ExtractorError(f"the plugin {point.value} must be a subclass of Extractor with name = {name!r}")
        return plugin
    raise ExtractorError(
        f"unknown extractor {name!r}: choose from {', '.join(available())}, or install the package that provides it"
    )
