"""The commands that involve a second process or a model."""

import json
import signal
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

TOKENS = {"ENCDB_TOKEN": "w" * 32, "ENCDB_READ_TOKEN": "r" * 32}


@contextmanager
def running(cli, *arguments, stream, **env):
    """Yields the address that the command prints, and checks that Ctrl-C ends it cleanly."""
    with cli.start(*arguments, env=env) as process:
        try:
            yield next(line for line in getattr(process, stream) if "http://" in line).split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=60)
    assert process.returncode == 0 and "Traceback" not in said


def test_a_keyless_server_stores_and_ranks(cli, album):
    cli("rotate", "db", "k", "--scheme", "lwe")
    with running(cli, "serve", "served", "--create", "--port", 0, stream="stderr", ENCDB_KEY="", **TOKENS) as url:
        cli.error("copy", "db", url, code=3, ENCDB_TARGET_TOKEN=TOKENS["ENCDB_READ_TOKEN"])
        cli("copy", "db", url, ENCDB_TARGET_TOKEN=TOKENS["ENCDB_TOKEN"])
        query = "search", url, "photos/2024/3.jpg", "--max-distance", 0.1
        for extra in ([], ["--host", url]):
            assert [each["id"] for each in cli.json(*query, *extra, **TOKENS)] == ["2024/3.jpg"]
        assert "--where" in cli.error(*query, "--host", url, "--where", "a=1", **TOKENS)
        cli.error("list", url, code=3, ENCDB_TOKEN="x" * 32)


def test_ui_serves_the_gallery_until_interrupted(cli, album):
    cli("grant", "db", "reader", "--role", "read")
    with running(cli, "ui", "db", "--no-browser", "--key", "reader", stream="stdout") as url:
        origin, token = url.split("/#")
        with urlopen(Request(f"{origin}/api/about", b"{}", {"Authorization": f"Bearer {token}"})) as reply:
            assert json.load(reply).items() >= {"count": 6, "writable": False}.items()
        assert "port" in cli.error("ui", "db", "--port", origin.rpartition(":")[2], code=6)


def test_reindex(cli, album):
    cli("reindex", "db", "--extractor", "swatch,pca=4")
    assert cli.json("info", "db")["dim"] == 4
    assert cli.json("search", "db", "photos/2023/2.jpg")[0]["id"] == "2023/2.jpg"


def test_a_trained_model_runs_here_or_on_a_host(cli, photos):
    training = cli("train", "photos", "--preset", "vit-eir", "--epochs", 2, "--size", 32, "--grid", 2, "--dim", 16)
    assert "Epoch 2 of 2" in training.stderr
    cli("init", "thin", "--model", "vit-eir.safetensors")
    Path("vit-eir.safetensors").rename("moved")
    query = "search", "thin", "photos/2024/4.jpg", "-k", 1
    with running(cli, "serve", "thin", "--model", "moved", "--port", 0, stream="stderr", **TOKENS) as url:
        assert cli.json("add", "thin", "photos", "--host", url, **TOKENS)["added"] == 6
        assert cli.json(*query, "--host", url, **TOKENS)[0]["metadata"]["name"] == "4.jpg"
    assert cli.json(*query, "--weights", "moved")[0]["metadata"]["name"] == "4.jpg"


def test_audit(cli):
    rng = np.random.default_rng(0)
    np.save("sample.npy", np.repeat(rng.normal(size=(4, 8)), 50, 0) + rng.normal(0, 0.2, (200, 8)))
    np.save("labels.npy", np.repeat(range(4), 50))
    findings = cli.json("audit", "sample.npy", "--labels", "labels.npy", ENCDB_KEY=None)
    assert {each["scheme"] for each in findings} >= {"sealed", "lwe", "aspe"}
    assert "aspe" in cli("audit", "sample.npy").stdout
