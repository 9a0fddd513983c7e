"""Choosing, fitting and changing a database's extractor."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from encdb.database.batch import extract_all
from encdb.database.reading import Reading
from encdb.engine.images import ORIGINAL, read_image
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.records import Extras, Records, objects
from encdb.engine.writes import Write
from encdb.errors import ExtractorError
from encdb.inputs import checked_vectors

if TYPE_CHECKING:
    from encdb.extractors import Extractor

_FIT_SAMPLE = 2000


def make_extractor(extractor: str | Extractor, **options: Any) -> Extractor:
    from encdb import extractors

    if isinstance(extractor, str):
        return extractors.build(extractor, **options)
    if not isinstance(extractor, extractors.Extractor):
        raise TypeError(f"extractor must be a name or an Extractor, not {type(extractor).__name__}")
    return extractor


def require_scheme(extractor: Extractor | None, scheme: str) -> None:
    if extractor and scheme not in extractor.schemes:
        reason = f": {extractor.scheme_reason}" if hasattr(extractor, "scheme_reason") else ""
        raise ValueError(f"{extractor.name} works only under {' or '.join(extractor.schemes)}, not {scheme}{reason}")


class _StoredImages(Sequence[bytes]):
    def __init__(self, snapshot: KeyedSnapshot, images: list[Any]) -> None:
        self._snapshot, self._images = snapshot, images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _StoredImages(self._snapshot, self._images[index])
        return read_image(self._snapshot.blocks, self._snapshot.ring, self._images[index], ORIGINAL)


class Extracting(Reading):
    def fit(self, images: Sequence[Any], labels: Sequence[Any] | None = None) -> None:
        """Fit the extractor on sample images and, optionally, their class labels.

        Records that are already stored get new vectors from their images, as in `reindex`.
        """
        self._known.ring.require_owner()
        extractor = self._owner.read(self._need_extractor)
        self._extractor = None  # from here on it is ahead of the database
        extractor.fit(images if isinstance(images, Sequence) else list(images), labels)
        self.reindex(extractor)

    def reindex(self, extractor: "str | Extractor", *, executor: Executor | None = None) -> None:  # noqa: UP037
        """Compute every vector again from the stored images, with another extractor.

        One that needs fitting is fitted on a sample of them. The change is one commit at the end, so an
        interruption leaves the database as it was. Other writers carry on meanwhile.
        """
        self._known.ring.require_owner()
        made = make_extractor(extractor)
        require_scheme(made, self.scheme)
        features: dict[bytes, tuple[np.ndarray, bytes | None]] = {}  # by the image's salt

        def catch_up(snapshot: KeyedSnapshot) -> tuple[np.ndarray, list[Any]]:
            found = snapshot.records(snapshot.live_rows(), vectors=False)
            extras: list[Any] = list(map(Extras.parse, found.extras))
            for name, each in zip(found.ids.tolist(), extras, strict=True):
                if each.image is None:
                    raise ExtractorError(f"record {name!r} has no image to compute a vector from; nothing was changed")
            new = [row for row, each in enumerate(extras) if each.image[0] not in features]
            images = _StoredImages(snapshot, [extras[row].image for row in new])
            if new:
                if not made.fitted:
                    made.fit(images[:: -(-len(new) // _FIT_SAMPLE)])
                names = found.ids[new].tolist()
                vectors, codes, _ = extract_all(made, iter(images), thumbnails=False, executor=executor, ids=names)
                packed = [None] * len(new) if codes is None else map(bytes, np.packbits(codes, 1))
                features.update(
                    zip((extras[row].image[0] for row in new), zip(vectors, packed, strict=True), strict=True)
                )
            return found.ids, extras

        def commit(write: Write) -> KeyedSnapshot:
            ids, extras = catch_up(write.base)
            settings = replace(write.base.settings, dim=made.dim, learned_bits=made.bits)
            settings.validate()
            vectors = checked_vectors([features[each.image[0]][0] for each in extras], made.dim, settings.metric)
            packed = objects([each._replace(code=features[each.image[0]][1]).to_bytes() for each in extras])
            return write.replace_all(settings, made.dump(), Records(ids, vectors, packed) if extras else None)

        replace(self._known.settings, dim=made.dim).validate()
        self._owner.read(catch_up)
        self._owner.write(commit)
        self._extractor = made.dump(), made

    def scramble(self, image: Any, id: Any = None) -> np.ndarray:
        """An image as a host may see it, under the `vit-eir` and `hybrid-densenet` presets."""
        extractor = self._owner.read(self._need_extractor)
        if not hasattr(extractor, "scramble"):
            raise ExtractorError(f"{extractor.name} works on plain images; only the scrambling presets scramble")
        return np.asarray(extractor.scramble(image, id))
