"""Runs a page's examples as a reader would: `python -m tests.examples PAGE`, in the environment to be tested.

Its shell blocks run as one script, and then its Python blocks as another, in a new folder with a few photos.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.photos import photo

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    """All but those marked `<!-- not run -->`, which install, or serve until they are stopped."""
    return re.findall(rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```", Path(page).read_text(), re.M | re.S)


def _run(command, folder, env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ENCDB_", "PYTHONPATH"))}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = inherited | {"PATH": path, "ENCDB_PASSPHRASE": "typed at the prompt"} | env
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(sources, folder, **env):
    """The comment after each `print` is what it must print."""
    script = "\n".join(sources)
    printed = _run([sys.executable, "-c", script], folder, env).splitlines()
    assert printed and printed == re.findall(r"^ *print\(.*\)  # (.*)", script, re.M), printed


def run_page(page, folder):
    (folder / "photos").mkdir()
    for seed, name in enumerate(["beach", "forest", "street"]):
        (folder / "photos" / f"{name}.jpg").write_bytes(photo(seed, (320, 240)))
    (folder / "query.jpg").write_bytes(photo(0, (300, 228)))
    printed = _run(["bash", "-euo", "pipefail", "-c", "\n".join(blocks(page, "sh"))], folder, {})
    assert re.search(r"^distance +id.*\n +[\d.]+ +\S+/beach\.jpg", printed, re.M), printed
    run_python(blocks(page, "python"), folder)


def without_photos(page):
    return [source for source in blocks(page, "python") if "extractor=" not in source]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if "--core" in sys.argv:
            run_python(without_photos(sys.argv[1]), scratch)
        else:
            run_page(sys.argv[1], Path(scratch))
