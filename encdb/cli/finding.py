"""Searching, and reading records."""

import os
import sys
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import click

import encdb
from encdb.cli import options
from encdb.cli.options import PATH, POSITIVE
from encdb.cli.output import note, print_csv, print_json, print_table, progress, say
from encdb.text import counted, shown

type Where = dict[str, Any] | None
_LISTED_FIELDS = 6
_RECORDS_AT_ONCE = 1024
# What `add` reads from each file. A table shows these only when asked, so that the user's own fields fit.
_OF_THE_FILE = {"name", "folder", "size", "modified", "width", "height", "format"}

fields_option = click.option(
    "--fields",
    metavar="A,B",
    callback=lambda context, option, text: text and [name.strip() for name in text.split(",")],
    help="The metadata fields to show as columns.",
)
html_option = click.option("--html", type=PATH, help="Write a contact sheet, which is not encrypted, to this file.")


def _cells(record: encdb.Record | encdb.Hit, fields: Sequence[str]) -> list[Any]:
    return [record.id, *(record.metadata.get(name, "") for name in fields)]


def _usual_fields(records: Sequence[encdb.Record | encdb.Hit]) -> list[str]:
    names = {name: None for each in records for name in each.metadata if not (each.has_image and name in _OF_THE_FILE)}
    return list(names)[:_LISTED_FIELDS]


def _queries(db: encdb.Database, paths: Sequence[Path]) -> Iterator[tuple[list[str], encdb.Trapdoors]]:
    """For each file, the names of its queries and their trapdoors."""
    from encdb.cli.vectors import is_vector_file, read_vectors
    from encdb.extractors.images import MAX_BYTES

    for path in paths:
        if is_vector_file(path):
            vectors = read_vectors([path], db)
            yield [f"{path}[{row}]" for row in range(len(vectors))], db.trapdoors(vectors)
            continue
        if db.extractor is None:
            raise ValueError(f"{db.location} holds vectors, so a query is a .npy or .fvecs file, or --like ID")
        try:
            yield [str(path)], db.trapdoors([sys.stdin.buffer.read(MAX_BYTES + 1) if str(path) == "-" else path])
        except encdb.ImageError as error:
            raise encdb.ImageError(f"{path}: {error.__cause__ or error}") from None


@click.command()
@options.with_database
@click.argument("paths", metavar="[QUERY]...", nargs=-1, type=PATH)
@click.option("--like", metavar="ID", help="Search by a stored record instead.")
@click.option("-k", type=POSITIVE, default=10, metavar="N", help="How many results. Default: 10.")
@options.where_option
@click.option("--max-distance", type=float, help="Leave out anything farther.")
@click.option("--probes", type=POSITIVE, metavar="N", help="Leaves to scan: more is slower and misses less.")
@click.option("--exact", is_flag=True, help="Compare with every record.")
@options.host_option
@options.weights_option
@fields_option
@html_option
@options.json_option
def search(
    db: encdb.Database,
    paths: tuple[Path, ...],
    like: str | None,
    where: Where,
    max_distance: float | None,
    host: str | None,
    fields: list[str] | None,
    html: Path | None,
    as_json: bool,
    **effort: Any,
) -> None:
    """Find the records nearest to a photo or vector.

    QUERY is an image, - for one on standard input, or a .npy or .fvecs file with a query in each row.
    """
    if bool(paths) == (like is not None):
        raise click.UsageError("give either a QUERY or --like ID")
    ranker = options.ranking_host(db, host)
    if ranker and (where or like is not None):
        raise click.UsageError("a host can read neither metadata nor ids, so --where and --like do not go with --host")
    results: list[tuple[str, encdb.Hits]] = []
    with progress("Searching"):
        if like is not None:
            id = options.stored_ids(db, [like])[0]
            results.append((str(id), db.search(like=id, where=where, max_distance=max_distance, **effort)))
        for names, trapdoors in _queries(db, paths):
            if ranker:
                batch = db.decrypt(ranker.search_many(trapdoors, **effort), trapdoors)
                limit = float("inf") if max_distance is None else max_distance
                found = [hits[: int((hits.distances <= limit).sum())] for hits in batch]
            else:
                found = list(db.search_many(trapdoors, where=where, max_distance=max_distance, **effort))
            results += zip(names, found, strict=True)
    if html:
        _write_sheet(html, "Search results", [(f"Nearest to {name}", hits) for name, hits in results])
    _print_hits([(name, hit) for name, hits in results for hit in hits], len(results) > 1, fields, as_json)


def _print_hits(hits: list[tuple[str, encdb.Hit]], named: bool, fields: list[str] | None, as_json: bool) -> None:
    if as_json:
        print_json(
            {"query": name, "id": hit.id, "distance": hit.distance, "metadata": hit.metadata} for name, hit in hits
        )
    elif hits:
        fields = fields or _usual_fields([hit for _, hit in hits])
        rows = ([name] * named + [f"{hit.distance:z.4f}", *_cells(hit, fields)] for name, hit in hits)
        print_table(["query"] * named + ["distance", "id", *fields], rows, right=[int(named)])
    else:
        note("Nothing found.")


def _write_new(path: Path, data: bytes) -> None:
    """A private file. It never replaces another, or follows a link."""
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise


def _write_sheet(path: Path, title: str, sections: Sequence[tuple[str, Any]]) -> None:
    from encdb import sheet

    page = sheet.page(title, sections).encode()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(sheet.OPENING)) != sheet.OPENING.encode():
                raise FileExistsError(f"{path} exists and is not a contact sheet; name another file")
        path.unlink()
    _write_new(path, page)
    note(f"Wrote {path}, which is not encrypted.")


def _save_image(record: encdb.Record, folder: Path) -> Path:
    from encdb.database.export import file_name

    image = record.image()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    first = folder / file_name(record.id, image)
    paths = (first.with_stem(f"{first.stem}-{number}") if number > 1 else first for number in count(1))
    path = next(each for each in paths if not os.path.lexists(each))
    _write_new(path, image)
    return path


@click.command()
@options.with_database
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, metavar="FOLDER", help="Save the original images here; - writes one out.")
@options.json_option
def get(db: encdb.Database, ids: tuple[str, ...], output: Path | None, as_json: bool) -> None:
    """Show records, or save their original images.

    A photo may be named by a relative path. Saved files get harmless names, and replace nothing.
    """
    records = db.get_many(options.stored_ids(db, ids))
    if str(output) == "-":
        if len(records) > 1 or as_json or sys.stdout.isatty():
            raise click.UsageError("--output - writes one image, to a pipe or file")
        sys.stdout.buffer.write(records[0].image())
        return
    if output and (bare := [each.id for each in records if not each.has_image]):
        raise KeyError(f"record {bare[0]!r} has no image")
    saved = [{"file": str(_save_image(each, output))} if output else {} for each in records]
    if as_json:
        print_json(
            {"id": each.id, "metadata": each.metadata, "has_image": each.has_image, "vector": each.vector.tolist()}
            | file
            for each, file in zip(records, saved, strict=True)
        )
    elif output:
        for file in saved:
            say(file["file"])
    else:
        for number, record in enumerate(records):
            start = " ".join(f"{value:.4g}" for value in record.vector[:4]) + " ..." * (db.dim > 4)
            print(end="\n" if number else "")
            print_table(None, [("id", record.id), *record.metadata.items(), ("vector", f"{db.dim} values: {start}")])


@click.command("list")
@options.with_database
@options.where_option
@click.option("--limit", type=POSITIVE, metavar="N", help="At most this many.")
@fields_option
@click.option("--count", "form", flag_value="count", help="Print only how many match.")
@click.option("--ids", "form", flag_value="ids", help="Print only the ids, one on each line.")
@click.option("--csv", "form", flag_value="csv", help="Print CSV with every field, safe to open in a spreadsheet.")
@click.option("--json", "form", flag_value="json", help="Print JSON.")
def list_(db: encdb.Database, where: Where, limit: int | None, fields: list[str] | None, form: str | None) -> None:
    """List records."""
    if form == "count":
        print(db.count(where))
        return
    if form == "ids":
        sys.stdout.writelines(shown(str(id)) + "\n" for id in db.ids(where)[:limit])
        return
    records = islice(db.records(where), limit)
    if form == "json":
        print_json({"id": each.id, "metadata": each.metadata} for each in records)
    elif form == "csv":
        fields = fields or list({name: None for each in islice(db.records(where), limit) for name in each.metadata})
        print_csv(["id", *fields], (_cells(each, fields) for each in records))
    elif first := list(islice(records, _RECORDS_AT_ONCE)):
        fields = fields or _usual_fields(first)
        print_table(["id", *fields], (_cells(each, fields) for part in (first, records) for each in part))
    else:
        note("No records match." if where else "No records yet.")


@click.command()
@options.with_database
@click.option("--max-distance", type=float, help="How near counts as the same. Default: 0.05 under cosine.")
@options.where_option
@fields_option
@html_option
@options.json_option
def duplicates(
    db: encdb.Database,
    max_distance: float | None,
    where: Where,
    fields: list[str] | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Find groups of near-identical records."""
    with progress("Comparing"):
        groups = db.duplicates(max_distance, where=where)
    records = [db.get_many(group) for group in groups] if html or not as_json else []
    if html:
        _write_sheet(html, "Duplicates", [(f"Group {number}", group) for number, group in enumerate(records, 1)])
    if as_json:
        print_json(groups)
    elif groups:
        photos = any(group[0].has_image for group in records)
        fields = fields or (["width", "height", "size"] if photos else [])
        rows = ([number, *_cells(each, fields)] for number, group in enumerate(records, 1) for each in group)
        print_table(["group", "id", *fields], rows, right=[0])
        note(f"{counted(sum(map(len, groups)), 'record')} in {counted(len(groups), 'group')}.")
    else:
        note("No duplicates.")
