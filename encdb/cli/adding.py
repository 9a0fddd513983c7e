"""Creating a database, and putting photos or vectors in it."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import encdb
from encdb.cli import options
from encdb.cli.options import PATH, POSITIVE, SCHEMES
from encdb.cli.output import announce_compiling, note, progress, report, say
from encdb.cli.passphrases import unlock
from encdb.cli.program import FAILED
from encdb.presets import PRESETS
from encdb.text import counted

if TYPE_CHECKING:
    from encdb.cli.tables import Hints

_UNMATCHED_SHOWN = 20


@click.command()
@options.location_argument
@options.key_option
@click.option("--extractor", metavar="SPEC", help="dinov2 (default), fused, vlad-sift, timm:NAME, a plugin...")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="One of the papers' systems.")
@click.option("--model", type=PATH, help="A file from 'encdb train'.")
@click.option("--dim", type=POSITIVE, metavar="N", help="Hold your own vectors of N values, with no extractor.")
@click.option("--metric", type=click.Choice(["cosine", "l2", "ip"], case_sensitive=False), help="Default: cosine.")
@click.option("--scheme", type=SCHEMES, help="sealed (default) reveals least; lwe and aspe let a keyless host rank.")
@click.option("--epsilon", type=float, help="Under lwe and aspe, the hash layer's budget for each bit. Default: 8.")
@click.option("--published", is_flag=True, help="Search as the preset's paper does, with one probe.")
def init(location: str, key_file: Path | None, **settings: Any) -> None:
    """Create a database, for photos or (--dim) for vectors."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if not settings.keys() & {"extractor", "preset", "model", "dim"}:
        settings["extractor"] = "dinov2"
    key = unlock(key_file)[0]
    announce_compiling()
    with progress("Creating"):
        db = encdb.create(location, key, **settings)
    with db:
        holds = f"photos ({db.extractor.name})" if db.extractor else f"vectors of {db.dim:,} values"
        say(f"Created {location} for {holds}: {db.metric} metric, {db.scheme} scheme.")


@click.command()
@options.with_database
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option("--metadata", "metadata_file", type=PATH, help="A CSV or JSON Lines file of fields to store.")
@click.option("--id-column", metavar="NAME", help="Its column that names the photo, or holds the vector's id.")
@click.option("--text", multiple=True, metavar="NAME", help="Keep this CSV column as text.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The CSV's decimal mark, if it is unclear.")
@click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="The order of the CSV's dates, if it is unclear.")
@click.option("--label", metavar="FIELD", help="Fit the extractor with this field, or 'folder', as the class.")
@click.option("--relative-to", type=PATH, metavar="FOLDER", help="Make ids paths from here, not absolute ones.")
@click.option("--replace", is_flag=True, help="Let vectors replace records with the same ids.")
@options.host_option
@options.weights_option
@options.json_option
def add(
    db: encdb.Database,
    paths: tuple[Path, ...],
    metadata_file: Path | None,
    label: str | None,
    relative_to: Path | None,
    replace: bool,
    host: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Add photos, folders of photos, or .npy and .fvecs files.

    A photo's id is its path. Run it again to resume or catch up: unchanged photos are passed over. Damaged photos
    and metadata rows that match no photo are listed, the rest are kept, and the exit code is 1.

    Vectors go in as one batch. Their ids come from the metadata file, row by row, or else count on from the
    highest so far.
    """
    from encdb.cli.tables import Hints
    from encdb.cli.vectors import is_vector_file

    hints = Hints(**reading)
    if all(map(is_vector_file, paths)):
        _add_vectors(db, paths, metadata_file, hints, replace, as_json)
    elif any(map(is_vector_file, paths)):
        raise click.UsageError("add either photos or files of vectors, not both at once")
    elif db.extractor is None:
        raise ValueError(f"{db.location} holds vectors, so it takes .npy and .fvecs files")
    elif options.ranking_host(db, host):
        raise click.UsageError("add uses --host only with a preset that scrambles photos")
    else:
        _add_photos(db, paths, metadata_file, hints, label, relative_to, as_json)


def _add_vectors(
    db: encdb.Database, paths: tuple[Path, ...], table: Path | None, hints: Hints, replace: bool, as_json: bool
) -> None:
    from encdb.cli.metadata import for_vectors
    from encdb.cli.vectors import read_vectors

    vectors = read_vectors(paths, db)
    ids: Any
    ids, metadata = for_vectors(table, len(vectors), db.id_type, hints) if table else (None, None)
    if ids is None:
        if db.id_type is str:
            raise ValueError("this database's ids are text: give them in an id column of a --metadata file")
        first = max(db.ids(), default=-1) + 1
        ids = range(first, first + len(vectors))
    before = len(db)
    with progress(f"Adding {counted(len(vectors), 'vector')}"):
        (db.upsert if replace else db.insert)(ids, vectors, metadata=metadata)
    added = len(db) - before if replace else len(vectors)
    sentence = f"Added {counted(added, 'vector')}"
    if replace:
        sentence += f", replaced {len(vectors) - added:,}"
    elif isinstance(ids, range):
        sentence += f", with ids {ids[0]} to {ids[-1]}"
    report(as_json, {"added": added, "updated": len(vectors) - added}, sentence + ".")


def _add_photos(
    db: encdb.Database,
    paths: tuple[Path, ...],
    table: Path | None,
    hints: Hints,
    label: str | None,
    relative_to: Path | None,
    as_json: bool,
) -> None:
    from encdb import ingest
    from encdb.cli.metadata import for_photos

    for path in paths:
        path.lstat()
    fields, unmatched = for_photos(table, paths, hints) if table else ({}, [])

    def label_of(photo: Path) -> Any:
        known = {"folder": photo.parent.name, **fields.get(photo, {})}
        if (value := known.get(str(label), known.get(str(label).lower()))) is None:
            raise ValueError(f"{photo} has no field {label!r} to take its class from")
        return value

    with progress("Finding photos") as advance:
        done = ingest.add(
            db,
            paths,
            metadata=fields.get,
            labels=label_of if label else None,
            relative_to=relative_to,
            progress=lambda stage, done, total: advance(stage.capitalize(), done, total),
        )
    for each in done.damaged:
        note(f"damaged: {each.path}: {each.cause}")
    for row in unmatched[:_UNMATCHED_SHOWN]:
        note(f"unmatched: {table}, line {row.line}: no photo is named {row.name!r}")
    if len(unmatched) > _UNMATCHED_SHOWN:
        note(f"unmatched: {len(unmatched) - _UNMATCHED_SHOWN:,} more rows, which --json lists")
    result = asdict(done) | {
        "damaged": [{"path": str(each.path), "cause": each.cause} for each in done.damaged],
        "unmatched": [{"line": row.line, "name": row.name} for row in unmatched],
    }
    others = {
        f"{done.updated:,} updated": done.updated,
        f"{done.unchanged:,} unchanged": done.unchanged,
        f"{len(done.damaged):,} damaged": done.damaged,
        f"{counted(done.skipped, 'other file')} passed over": done.skipped,
        f"{counted(len(unmatched), 'metadata row')} unmatched": unmatched,
    }
    report(as_json, result, "; ".join([f"Added {counted(done.added, 'photo')}", *filter(others.get, others)]) + ".")
    if done.damaged or unmatched:
        click.get_current_context().exit(FAILED)
