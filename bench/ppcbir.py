"""PP-CBIR on Corel-1k. The paper gives its results only as plots, so there are no figures to print beside ours."""

from pathlib import Path

from bench import corel
from bench.retrieval import COST_COLUMNS, fitted, heading, measure, row
from encdb.extractors import build
from encdb.presets import PRESETS

WORDS = (2, 4, 8, 16, 32)
DEPTHS = (10, 20)


def report(data: Path) -> None:
    photos, preset = corel.load("corel1k", data), PRESETS["ppcbir"]
    heading(
        "PP-CBIR on Corel-1k, ranked by a host under aspe (the paper's own figures are only plotted)",
        ["Extractor", "P@10", "P@20", "One probe P@10", "One probe P@20", *COST_COLUMNS],
    )
    for name in ("vlad-sift", "vlad-orb"):
        descriptors = list(build(name).prepared(photos.paths))
        for options in [{"words": words} for words in WORDS] + [preset.options] * (name == preset.extractor):
            extractor = build(name, **options)
            vlad = getattr(extractor, "inner", extractor)
            vlad.learn_descriptors([descriptors[photo] for photo in photos.stored])
            features = fitted(extractor, vlad.embed(descriptors), photos)
            ours, published = (
                measure(photos, features, DEPTHS, preset="ppcbir", extractor=extractor, published=published)
                for published in (False, True)
            )
            spec = ",".join([name, *(f"{key}={value}" for key, value in options.items())])
            label = f"`{spec}`" + " (the preset)" * (options is preset.options)
            row(label, *ours.accuracy(), *published.accuracy(), *published.costs())
