"""The pipeline behind `encdb add`: reading, decoding, inference and writing overlap, in bounded memory."""

import errno
import os
import random
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from encdb.database import Database
from encdb.errors import ExtractorError, ImageError, MissingExtraError
from encdb.extractors import Extractor, decode, read_image
from encdb.extractors.base import Extracted
from encdb.extractors.walk import is_photo, locate, name_of, printable, walk
from encdb.machine import cores
from encdb.paths import StrPath, mode_at

type Progress = Callable[[str, int, int], None]

FIT_SAMPLE = 2_000

# A commit is due at the first of these. They bound both memory and the work that a crash can lose.
_COMMIT_ROWS = 256
_COMMIT_BYTES = 32 << 20
_COMMIT_SECONDS = 10.0

_EPOCH = datetime.fromtimestamp(0, UTC)
_FILE_ERRORS = (OSError, ImageError, MissingExtraError)


@dataclass(frozen=True)
class Damaged:
    path: Path
    cause: str


@dataclass
class Report:
    """Counts of files. `updated` had changed in content or metadata; `skipped` are not photos."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    skipped: int = 0
    damaged: list[Damaged] = field(default_factory=list)


@dataclass
class _Photo:
    path: Path
    id: str
    data: bytes
    of_file: dict[str, Any]
    extra: Mapping[str, Any]
    known: bool


def add(
    db: Database,
    paths: StrPath | Iterable[StrPath],
    *,
    metadata: Callable[[Path], Mapping[str, Any] | None] | None = None,
    labels: Callable[[Path], Any] | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    thumbnails: bool = True,
    relative_to: StrPath | None = None,
) -> Report:
    """Store the photos in files and folders, each under its `file_id`. Run it again to resume or to catch up.

    A damaged photo is reported and the rest are kept. An extractor that needs fitting is first fitted on a sample,
    with `labels(path)` if given. `metadata(path)` gives further fields, which win over those read from the file.
    `progress(stage, done, total)` is called with the stages "fitting" and "adding".
    """
    if db.extractor is None:
        raise ExtractorError("this database holds plain vectors: create it with an extractor to add photos")
    if db.id_type is int:
        raise ValueError("this database has integer ids, and photos are added under their paths")
    roots = [locate(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    base = None if relative_to is None else Path(relative_to).resolve()
    for root in roots:
        if not mode_at(root):
            raise FileNotFoundError(errno.ENOENT, "no such file or folder", str(root))
        if base is not None and not root.is_relative_to(base):
            raise ValueError(f"{root} is not inside {base}")
    progress = progress or (lambda stage, done, total: None)

    if not db.extractor.fitted and (sample := _sample(roots, progress)):
        db.fit(_Watched(sample, progress), None if labels is None else [labels(path) for path in sample])
    return _Run(db, roots, base, metadata, progress).run(executor, thumbnails)


class _Watched(list[Path]):
    """A sample that reports how far the extractor has read it."""

    def __init__(self, paths: list[Path], progress: Progress) -> None:
        super().__init__(paths)
        self._progress = progress

    def __iter__(self) -> Iterator[Path]:
        for done in range(len(self)):
            yield self[done]
            self._progress("fitting", done + 1, len(self))


def _photos(roots: list[Path]) -> Iterator[Path]:
    return (path for path, error in walk(roots) if error is None and is_photo(path))


def _sample(roots: list[Path], progress: Progress) -> list[Path]:
    """Up to `FIT_SAMPLE` readable photos, drawn evenly from all the folders."""
    rng = random.Random(0)
    drawn: list[Path] = []
    for count, path in enumerate(_photos(roots)):
        if count < FIT_SAMPLE:
            drawn.append(path)
        elif (slot := rng.randrange(count + 1)) < FIT_SAMPLE:
            drawn[slot] = path
    progress("fitting", 0, len(drawn))
    with ThreadPoolExecutor(cores()) as pool:
        return [path for path, sound in zip(drawn, pool.map(_decodes, drawn), strict=True) if sound]


def _decodes(path: Path) -> bool:
    try:
        _describe(path)
        decode(read_image(path), 32)
    except _FILE_ERRORS:
        return False
    return True


def _describe(path: Path) -> dict[str, Any]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ImageError("not a regular file")
    return {
        "name": printable(path.name),
        "folder": printable(path.parent.name),
        "size": status.st_size,
        "modified": (_EPOCH + timedelta(microseconds=status.st_mtime_ns // 1000)).isoformat(timespec="microseconds"),
    }


@dataclass
class _Run:
    db: Database
    roots: list[Path]
    base: Path | None
    metadata: Callable[[Path], Mapping[str, Any] | None] | None
    progress: Progress

    def run(self, executor: Executor | None, thumbnails: bool) -> Report:
        self.report = Report()
        self.done, self.total = 0, sum(1 for _ in _photos(self.roots))
        self.progress("adding", 0, self.total)
        waiting: deque[_Photo] = deque()

        def files() -> Iterator[bytes]:
            for photo in self._changed():
                waiting.append(photo)
                yield photo.data

        extractor = self.db.extractor
        assert extractor is not None
        with _Writer(self.db, extractor) as self.writer:
            rows: Iterator[Extracted | Exception]
            if extractor.fitted:
                rows = extractor.scan(files(), thumbnails=thumbnails, executor=executor)
            else:  # No photo could be read for fitting. This pass only lists why.
                rows = map(_why_unreadable, files())
            for row in rows:
                photo = waiting.popleft()
                if isinstance(row, Extracted):
                    self.writer.put(photo, row)
                    self.report.updated += photo.known
                    self.report.added += not photo.known
                else:
                    self._note_damage(photo.path, row)
                self._step()
        self.report.damaged.sort(key=lambda damaged: damaged.path)
        return self.report

    def _changed(self) -> Iterator[_Photo]:
        """The photos that need extracting. All other files are settled on the way."""
        for path, error in walk(self.roots):
            if error is not None:
                self._note_damage(path, error)
            elif not is_photo(path):
                self.report.skipped += 1
            elif photo := self._examine(path):
                yield photo
            else:
                self._step()

    def _examine(self, path: Path) -> _Photo | None:
        id = name_of(path, self.base)
        extra = (self.metadata(path) if self.metadata else None) or {}
        record = self.db.get(id) if id in self.db else None
        stored = record.metadata if record is not None else {}
        try:
            of_file = _describe(path)
            untouched = all(stored.get(name) == of_file[name] for name in ("size", "modified"))
            data = None if untouched else read_image(path)
        except _FILE_ERRORS as error:
            self._note_damage(path, error)
            return None
        if data is not None and not (record is not None and record.has_image and record.image() == data):
            return _Photo(path, id, data, of_file, {**_own_fields(stored), **extra}, record is not None)
        fresh = {**stored, "modified": of_file["modified"], **extra}
        if fresh != stored:
            self.writer.put_metadata(id, fresh)
        same = all(name in stored and stored[name] == value for name, value in extra.items())
        self.report.unchanged += same
        self.report.updated += not same
        return None

    def _note_damage(self, path: Path, error: Exception) -> None:
        self.report.damaged.append(Damaged(path, getattr(error, "strerror", None) or str(error)))

    def _step(self) -> None:
        self.done += 1
        self.progress("adding", self.done, max(self.done, self.total))


def _own_fields(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What the user put on a record, which outlives an edit of the photo."""
    automatic = ("name", "folder", "size", "modified", "width", "height", "format", "taken", "camera")
    return {name: value for name, value in stored.items() if name not in automatic}


def _why_unreadable(data: bytes) -> Exception:
    try:
        decode(data, 32)
    except _FILE_ERRORS as error:
        return error
    return ImageError("appeared while adding: run again")


class _Writer:
    """Commits batches on a thread of its own, one at a time, while the next is being extracted."""

    def __init__(self, db: Database, extractor: Extractor) -> None:
        self._db, self._extractor, self._state = db, extractor, extractor.state
        self._thread = ThreadPoolExecutor(1, "encdb-write")
        self._commit: Future[None] | None = None
        self._begin()

    def __enter__(self) -> _Writer:
        return self

    def __exit__(self, *_: object) -> None:
        """Keeps what is already extracted, on Ctrl-C too."""
        with self._thread:
            self._flush()
            self._wait()

    def put(self, photo: _Photo, row: Extracted) -> None:
        self._rows.append((photo, row))
        self._bytes += len(photo.data)
        self._flush_if_due()

    def put_metadata(self, id: str, metadata: dict[str, Any]) -> None:
        self._updates[id] = metadata
        self._flush_if_due()

    def _begin(self) -> None:
        self._rows: list[tuple[_Photo, Extracted]] = []
        self._updates: dict[str, dict[str, Any]] = {}
        self._bytes, self._deadline = 0, time.monotonic() + _COMMIT_SECONDS

    def _flush_if_due(self) -> None:
        count = len(self._rows) + len(self._updates)
        if count >= _COMMIT_ROWS or self._bytes >= _COMMIT_BYTES or time.monotonic() >= self._deadline:
            self._flush()

    def _flush(self) -> None:
        self._wait()
        self._commit = self._thread.submit(self._write, self._rows, self._updates)
        self._begin()

    def _wait(self) -> None:
        if self._commit is not None:
            self._commit.result()

    def _write(self, rows: list[tuple[_Photo, Extracted]], updates: dict[str, dict[str, Any]]) -> None:
        if updates:
            self._db.update_metadata(list(updates), list(updates.values()))
        if rows:
            if self._db.extractor is not self._extractor or self._extractor.state is not self._state:
                raise ExtractorError("the database was fitted or reindexed while these photos were read; add again")
            first = rows[0][1]
            self._db.upsert(
                [photo.id for photo, _ in rows],
                np.stack([row.vector for _, row in rows]),
                [photo.data for photo, _ in rows],
                [{**photo.of_file, **row.facts, **photo.extra} for photo, row in rows],
                codes=None if first.code is None else np.array([row.code for _, row in rows]),
                thumbnails=None if first.thumbnail is None else [row.thumbnail for _, row in rows],
            )
