"""Records as HTML with their thumbnails inside it: a strip for notebooks, and a contact sheet."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from encdb.errors import AccessError, ImageError, MissingExtraError
from encdb.text import label, shown

if TYPE_CHECKING:
    from encdb.results import Hit, Record

STRIP_LENGTH = 50
_TOOLTIP_CHARACTERS = 1000

OPENING = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="encdb">\n'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 Inter, system-ui, sans-serif }
body { max-width: 1200px; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1rem; overflow-wrap: anywhere }
</style>
"""
# A notebook may drop style sheets from an output, so these go on the elements.
_FIGURE = "flex:none;width:152px;margin:0;font:12px/1.5 Inter,system-ui,sans-serif"
_PICTURE = "display:block;width:152px;height:152px;margin:0 0 4px;object-fit:cover;border-radius:8px;background:#8882"
_LINE = "overflow:hidden;text-overflow:ellipsis;white-space:nowrap"


def data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + b64encode(jpeg).decode()


def thumbnail_url(record: Hit | Record) -> str | None:
    """None where there is no picture to show: none is stored, it is gone or unreadable, or the key may not see it."""
    try:
        if not record.has_image:
            return None
        if (small := record.thumbnail()) is None:
            from encdb.extractors.images import THUMBNAIL_SIDE, decode, thumbnail

            small = thumbnail(decode(record.image(), THUMBNAIL_SIDE))
        return data_url(small)
    except AccessError, ImageError, KeyError, MissingExtraError:
        return None


def _text(text: str) -> str:
    # Notebooks typeset whatever lies between dollar signs unless they are in elements of their own.
    return escape(text).replace("$", "<span>$</span>")


def _figure(record: Hit | Record) -> str:
    facts = [shown(record.id), *(f"{shown(name)}: {shown(value)}" for name, value in record.metadata.items())]
    tooltip = escape("\n".join(facts)[:_TOOLTIP_CHARACTERS])
    url = thumbnail_url(record)
    picture = f'<img src="{url}" alt="" style="{_PICTURE}">' if url else ""
    detail = f"{record.distance:z.4f}" if hasattr(record, "distance") else dimensions(record)
    return (
        f'<figure style="{_FIGURE}" title="{tooltip}">{picture}<figcaption><div style="{_LINE}">'
        f'{_text(label(record.id))}</div><div style="opacity:.65">{detail}</div></figcaption></figure>'
    )


def dimensions(record: Hit | Record) -> str:
    width, height = record.metadata.get("width"), record.metadata.get("height")
    return f"{width} \u00d7 {height}" if type(width) is type(height) is int else ""


def _row(records: Iterable[Hit | Record], flow: str) -> str:
    return f'<div style="display:flex;gap:12px;{flow}">{"".join(map(_figure, records)) or "Nothing found."}</div>'


def strip(hits: Sequence[Hit | Record]) -> str:
    """The first `STRIP_LENGTH`, side by side."""
    more = f"<p>and {len(hits) - STRIP_LENGTH:,} more</p>" if len(hits) > STRIP_LENGTH else ""
    return _row(hits[:STRIP_LENGTH], "overflow-x:auto;padding:4px 0") + more


def page(title: str, sections: Iterable[tuple[str, Iterable[Hit | Record]]]) -> str:
    """A document that loads and runs nothing, with a heading over each section's records."""
    title = escape(shown(title))
    body = (f"<h2>{escape(shown(heading))}</h2>\n{_row(records, 'flex-wrap:wrap')}\n" for heading, records in sections)
    return f"{OPENING}{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n{''.join(body)}</html>\n"
