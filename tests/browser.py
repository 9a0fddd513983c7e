"""Headless Chromium, and a gallery for it to look at."""

import os
import shutil
import threading
from contextlib import contextmanager

from encdb.gallery import Gallery


def find_chromium():
    return os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


def launch_options():
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    return {"executable_path": find_chromium(), "args": [f"--disable-{name}" for name in quiet]}


@contextmanager
def serving(db, **options):
    with Gallery(db, **options) as gallery:
        threading.Thread(target=gallery.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield gallery
        finally:
            gallery.shutdown()
