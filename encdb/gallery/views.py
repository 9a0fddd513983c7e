"""What the gallery's page may ask. Ids travel as text, since JavaScript's numbers lose large integers."""

import re
import shlex
from base64 import b64decode, b64encode
from io import BytesIO
from typing import Any

from rich.filesize import decimal

from encdb.database import Database
from encdb.database.export import file_name
from encdb.errors import AccessError, ImageError
from encdb.extractors.images import THUMBNAIL_SIDE, decode, thumbnail
from encdb.results import Hits, Record
from encdb.sheet import data_url, dimensions, thumbnail_url
from encdb.text import label, parse_id, parse_where, shown

# Browsers cannot lay out a page much taller than this many tiles make on a phone.
MAX_SHOWN = 100_000
MAX_TILES = 200
RESULTS = 120
_PREVIEW_SIDE = 1600

type Reply = dict[str, Any]


def _filter(text: str) -> tuple[dict[str, Any] | None, list[str]]:
    """The conditions in the filter box, and its plain words, which an id must contain."""
    if text.lstrip().startswith("{"):
        return parse_where([text]), []
    try:
        terms = shlex.split(text)
    except ValueError:
        terms = text.split()  # an apostrophe in a word
    words = [term for term in terms if set(term).isdisjoint("=<>")]
    return parse_where(term for term in terms if term not in words), [word.casefold() for word in words]


def _having(words: list[str], id: Any) -> bool:
    return all(word in str(id).casefold() for word in words)


class Views:
    """Each public method answers `POST /api/NAME`, with the request's JSON object as its arguments."""

    def __init__(self, db: Database, writable: bool) -> None:
        self._db, self._writable = db, writable

    def _record(self, id: str) -> Record:
        return self._db.get(parse_id(id, self._db.id_type))

    def _ranked(self, filter: str, **query: Any) -> Reply:
        where, words = _filter(filter)
        hits: Hits = self._db.search(k=MAX_SHOWN if words else RESULTS, where=where, **query)
        kept = [row for row, id in enumerate(hits.ids) if _having(words, id)][:RESULTS]
        return {"ids": [str(hits.ids[row]) for row in kept], "distances": hits.distances[kept].tolist()}

    def about(self) -> Reply:
        db = self._db
        return {
            "name": label(db.location.rstrip("/")),
            "count": len(db),
            "scheme": db.scheme,
            "metric": db.metric,
            "photos": db.extractor is not None,
            "writable": self._writable,
        }

    def browse(self, filter: str) -> Reply:
        where, words = _filter(filter)
        ids = sorted(id for id in self._db.ids(where) if _having(words, id))
        return {"ids": list(map(str, ids[:MAX_SHOWN])), "total": len(ids)}

    def search(self, image: str, filter: str) -> Reply:
        data = b64decode(image, validate=True)
        picture = data_url(thumbnail(decode(data, THUMBNAIL_SIDE)))
        return self._ranked(filter, query=data) | {"picture": picture}

    def similar(self, id: str, filter: str) -> Reply:
        record = self._record(id)
        return self._ranked(filter, like=record.id) | {"picture": thumbnail_url(record), "label": label(record.id)}

    def duplicates(self, filter: str, max_distance: float | None = None) -> Reply:
        where, words = _filter(filter)
        ids: list[str] = []
        sizes = []
        for group in self._db.duplicates(max_distance, where=where):
            if len(ids) < MAX_SHOWN and any(_having(words, id) for id in group):
                ids += map(str, group[:MAX_SHOWN])
                sizes.append(min(len(group), MAX_SHOWN))
        return {"ids": ids, "groups": sizes}

    def tiles(self, ids: list[str]) -> Reply:
        """A record that has been deleted meanwhile is left out."""
        if len(ids) > MAX_TILES:
            raise ValueError(f"at most {MAX_TILES} tiles at once")
        kind = self._db.id_type
        wanted = [parse_id(id, kind) for id in ids]
        try:
            records = self._db.get_many(wanted)
        except KeyError:
            records = self._db.get_many([id for id in wanted if id in self._db])
        return {
            "tiles": [
                {"id": str(each.id), "label": label(each.id), "size": dimensions(each), "picture": thumbnail_url(each)}
                for each in records
            ]
        }

    def details(self, id: str) -> Reply:
        record, picture, downloadable = self._record(id), None, False
        try:
            if record.has_image:
                original, out, downloadable = record.image(), BytesIO(), True
                image = decode(original, _PREVIEW_SIDE)  # a browser can show neither TIFF nor HEIC
                image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
                image.save(out, "JPEG", quality=88)
                picture = data_url(out.getvalue())
        except AccessError, ImageError:
            pass
        fields = [
            {"name": shown(name), "value": _readable(name, value), "filter": _same_as(name, value)}
            for name, value in record.metadata.items()
        ]
        about = {"label": label(record.id), "id": shown(str(record.id)), "fields": fields}
        return about | {"picture": picture, "downloadable": downloadable}

    def original(self, id: str) -> Reply:
        record = self._record(id)
        image = record.image()
        return {"name": file_name(record.id, image), "bytes": b64encode(image).decode()}

    def delete(self, id: str) -> Reply:
        if not self._writable:
            raise AccessError("this gallery is read-only")
        return {"deleted": self._db.delete([self._record(id).id])}


def _readable(name: str, value: Any) -> str:
    if name == "size" and type(value) is int and value >= 1000:
        return decimal(value)
    return re.sub(r"\A([-\d]{10})T([:\d]{8})(\.\d+)?", r"\1 \2 ", shown(value)).replace(" +00:00", " UTC").rstrip()


def _same_as(name: str, value: Any) -> str | None:
    """What to type in the filter box for records with this value, where a plain condition says it."""
    condition = f"{name}={shown(value)}"
    try:
        if value in parse_where([condition])["$and"][0][name]["$in"]:  # type: ignore[index]
            return shlex.quote(condition)
    except ValueError, KeyError:
        pass
    return None
