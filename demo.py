"""Index a folder of photos, then find one from an altered copy: first by the key holder, then by a keyless host."""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageEnhance

import encdb
from encdb import ingest
from encdb.extractors import decode


def altered(photo: bytes) -> Image.Image:
    picture = decode(photo)
    width, height = picture.size
    cropped = picture.crop((width // 10, height // 10, width, height)).rotate(4)
    return ImageEnhance.Brightness(cropped.transpose(Image.Transpose.FLIP_LEFT_RIGHT)).enhance(1.2)


def show(title: str, hits: encdb.Hits) -> None:
    print(f"\n{title}")
    for hit in hits:
        print(f"  {hit.distance:.3f}  {hit.id!a}")


def main(folder: Path) -> None:
    key = encdb.Key.generate()
    with tempfile.TemporaryDirectory() as scratch, encdb.create(scratch, key, extractor="dinov2") as db:
        print(f"Indexing {folder} (the first run also compiles the search kernels)", flush=True)
        report = ingest.add(db, [folder], relative_to=folder)
        if not report.added:
            sys.exit(f"there are no photos in {folder}")
        name = "chelsea.png" if "chelsea.png" in db else next(iter(db))
        query = altered(db.get(name).image())
        print(f"Encrypted {report.added} photos. The query is {name!a}: cropped, tilted, mirrored and brightened.")
        show("sealed, ranked by the key holder:", db.search(db.trapdoor(query), k=5))

        db.rotate(key, scheme="lwe")
        trapdoor = db.trapdoor(query)
        with encdb.Host(scratch) as host:
            reply = host.search(encdb.Trapdoor.from_bytes(trapdoor.to_bytes()), k=5)
        show("lwe, ranked by a Host with no key:", db.decrypt(reply, trapdoor))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1] if sys.argv[1:] else str(files("skimage") / "data")).expanduser())
    except (encdb.EncdbError, OSError) as error:
        sys.exit(str(error))
