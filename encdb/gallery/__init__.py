"""`encdb ui`: a gallery for the key holder, in a browser on the same machine."""

from encdb.gallery.server import Gallery

__all__ = ["Gallery"]
