import os
from pathlib import Path

import pytest

import encdb


def test_keygen_writes_a_private_file_and_never_replaces_one(cli):
    assert cli("keygen", "new", ENCDB_PASSPHRASE="pass phrase").stderr == ""
    before = Path("new").read_bytes()
    assert Path("new").stat().st_mode & 0o777 == 0o600 and encdb.Key.needs_passphrase("new")
    assert "never overwritten" in cli.error("keygen", "new")
    assert Path("new").read_bytes() == before


def test_a_key_with_no_passphrase_draws_a_warning_unless_asked_for(cli):
    assert "no passphrase" in cli("keygen", "one").stderr
    assert cli("keygen", "two", "--no-passphrase", ENCDB_PASSPHRASE="unused").stderr == ""
    assert not encdb.Key.needs_passphrase("two")
    os.chmod("two", 0o644)
    assert "chmod 600" in cli("init", "db", "--dim", 2, "--key", "two").stderr


def test_changing_the_passphrase_keeps_the_key(cli, album):
    assert "ENCDB_NEW_PASSPHRASE" in cli.error("passphrase")
    cli("passphrase", ENCDB_NEW_PASSPHRASE="one")
    assert "ENCDB_PASSPHRASE" in cli.error("info", "db", code=3)
    cli.error("passphrase", "k", ENCDB_PASSPHRASE="wrong", ENCDB_NEW_PASSPHRASE="two", code=3)
    cli("passphrase", "k", ENCDB_PASSPHRASE="one", ENCDB_NEW_PASSPHRASE="two")
    cli.error("info", "db", ENCDB_PASSPHRASE="one", code=3)
    cli("passphrase", "--remove", ENCDB_PASSPHRASE="two")
    assert cli.json("info", "db")["records"] == 6


def test_rotation_changes_key_and_scheme_and_keeps_the_passphrase(cli, album):
    cli("passphrase", ENCDB_NEW_PASSPHRASE="kept")
    cli("rotate", "db", "new", "--scheme", "lwe", ENCDB_PASSPHRASE="kept")
    cli.error("info", "db", ENCDB_PASSPHRASE="kept", code=3)
    cli.error("info", "db", "--key", "new", code=3)
    info = cli.json("info", "db", "--key", "new", ENCDB_PASSPHRASE="kept")
    assert (info["scheme"], info["records"]) == ("lwe", 6)


def test_the_scheme_can_change_under_the_same_key(cli, album):
    cli("rotate", "db", "k", "--scheme", "aspe")
    assert cli.json("info", "db")["scheme"] == "aspe"


@pytest.mark.parametrize("exists", [False, True])
def test_the_new_key_and_its_folder_are_synced_before_any_data_depends_on_it(cli, album, monkeypatch, exists):
    if exists:
        encdb.Key.generate().save("new")
    synced, fsync, rotate = set(), os.fsync, encdb.Database.rotate

    def note_sync(file):
        fsync(file)
        synced.add(os.fstat(file if isinstance(file, int) else file.fileno()).st_ino)

    def checked_rotate(db, new_key, **options):
        assert {os.stat("new").st_ino, os.stat(".").st_ino} <= synced
        assert encdb.Key.load("new").to_bytes() == new_key.to_bytes()
        rotate(db, new_key, **options)

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(encdb.Database, "rotate", checked_rotate)
    cli("rotate", "db", "new")
    cli("check", "db", "--key", "new")


@pytest.mark.parametrize(("path", "code"), [("missing/new", 4), ("db/new", 2), ("/dev/null", 2)])
def test_nothing_is_rotated_if_the_new_key_has_no_safe_place(cli, album, path, code):
    cli.error("rotate", "db", path, code=code)
    cli("check", "db")


@pytest.mark.parametrize("committed", [False, True])
def test_an_interrupted_rotation_is_finished_by_the_same_command(cli, album, monkeypatch, committed):
    rotate = encdb.Database.rotate

    def interrupted(*arguments, **options):
        if committed:
            rotate(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(encdb.Database, "rotate", interrupted)
        cli("rotate", "db", "new", code=130)
    saved = Path("new").read_bytes()
    cli("rotate", "db", "new")
    assert Path("new").read_bytes() == saved and cli.json("check", "db", "--key", "new")["records"] == 6


def test_grants(cli, album):
    cli("grant", "db", "searcher", ENCDB_PASSPHRASE="the owner's")
    cli("grant", "db", "reader", "--role", "read", "--no-passphrase")
    assert not encdb.Key.needs_passphrase("searcher")
    found = cli.json("search", "db", "photos/2023/1.jpg", "--key", "searcher", "--html", "sheet.html")
    assert found[0]["id"] == "2023/1.jpg" and "<img" not in Path("sheet.html").read_text()
    cli.error("get", "db", "2023/1.jpg", "-o", "out", "--key", "searcher", code=3)
    assert cli("get", "db", "2023/1.jpg", "-o", "-", "--key", "reader").stdout_bytes[:2] == b"\xff\xd8"
    for command in ("delete db 2023/1.jpg", "rotate db new", "grant db new", "compact db"):
        cli.error(*command.split(), "--key", "reader", code=3)
    assert not Path("new").exists() and not Path("out").exists()
    cli("rotate", "db", "new")
    cli.error("list", "db", "--key", "reader", code=3)
