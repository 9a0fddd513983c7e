import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import encdb
from encdb.cli import main
from tests.photos import photo


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from encdb.cli import main\n"
        "for name in [None, *main.commands]: main([name, '--help'][name is None:], standalone_mode=False)\n"
        "sys.exit(str({'numpy', 'numba', 'PIL', 'rich', 'cryptography', 'lmdb', 'click'} & sys.modules.keys()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.strip() == "{'click'}"
    assert done.stdout.count("Usage:") == len(main.commands) + 1


def test_no_option_takes_a_passphrase_or_a_token():
    valued = [each for command in main.commands.values() for each in command.params if not getattr(each, "is_flag", 0)]
    assert [each.opts for each in valued if "pass" in str(each.opts) or "token" in str(each.opts)] == []


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("info nowhere", 4, "nowhere"),
        ("info db --key nowhere", 4, "nowhere"),
        ("info db --key other", 3, "does not open"),
        ("info db --key notes.txt", 5, "not an encdb key file"),
        ("init db --dim 4", 2, "already"),
        ("init new --dim 4 --scheme rot13", 2, "rot13"),
        ("init new --extractor unheard-of", 1, "unheard-of"),
        ("add db nowhere", 4, "nowhere"),
        ("add db photos --metadata nowhere.csv", 4, "nowhere.csv"),
        ("search db notes.txt", 2, "notes.txt: not in a known image format"),
        ("search db photos", 2, "photos"),
        ("search db", 2, "QUERY"),
        ("search db --like 2023/0.jpg -k 0", 2, "-k"),
        ("search db photos/2023/0.jpg --host db", 2, "lwe"),
        ("get db absent", 4, "absent"),
        ("list db --where rating", 2, "not a filter"),
        ("list db --where {oops", 2, "JSON"),
        ("delete db", 2, "either"),
        ("delete db --where {}", 2, "everything"),
        ("check db --min-version 99", 5, "version"),
        ("export db photos", 2, "not an empty folder"),
        ("backup db db", 2, "already"),
        ("reindex db", 2, "--extractor"),
        ("serch db", 2, "serch"),
    ],
)
def test_a_failure_is_one_line_with_its_cause_and_code(cli, album, arguments, code, cause):
    encdb.Key.generate().save("other")
    Path("notes.txt").write_text("milk, eggs")
    assert cause in cli.error(*arguments.split(), code=code)
    assert not Path("new").exists()
    assert cli.json("check", "db")["records"] == 6


def test_a_missing_key_says_how_to_give_one(cli, album):
    assert "ENCDB_KEY" in cli.error("info", "db", ENCDB_KEY=None)


def test_an_unexpected_error_shows_its_traceback_only_when_asked(cli, album, monkeypatch):
    monkeypatch.setattr(encdb.Database, "stats", lambda self: 1 / 0)
    assert "ZeroDivisionError" in cli.error("info", "db", code=1)
    with pytest.raises(ZeroDivisionError):
        cli("info", "db", ENCDB_DEBUG="1")


def test_damage_has_its_own_exit_code(cli, album):
    data = Path("db/data.mdb")
    os.truncate(data, data.stat().st_size // 2)
    cli.error("check", "db", code=5)


def test_completion(cli):
    assert "_ENCDB_COMPLETE" in cli("completion", "bash").stdout
    asked = cli(_ENCDB_COMPLETE="bash_complete", COMP_WORDS="encdb init db --scheme l", COMP_CWORD="4")
    assert asked.stdout.split() == ["plain,lwe"]


def test_a_closed_pipe_ends_quietly(cli, key):
    with encdb.create("db", key, dim=2) as db:
        db.insert([f"{number:0200}" for number in range(2000)], np.ones((2000, 2)))
    with cli.start("list", "db") as process:
        assert process.stdout.readline() == "id\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_compiling_is_announced_once_and_only_when_it_happens(cli):
    Path("kernels.py").write_text("import numba\n@numba.njit(cache=True)\ndef double(x): return 2 * x")
    script = "import kernels, encdb.cli.output as o; o.announce_compiling(); kernels.double(1); kernels.double(1.0)"
    said = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr for _ in range(2)]
    assert [each.count("Compiling kernels") for each in said] == [1, 0]


class Terminal:
    """A command whose three streams are a pseudo-terminal."""

    def __init__(self, cli, *arguments):
        self.fd, theirs = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.process = cli.start(*arguments, env={"TERM": "xterm"}, start_new_session=True, **streams)
        os.close(theirs)
        self.screen, self.seen = "", 0

    def expect(self, text):
        while text not in self.screen[self.seen :]:
            assert select.select([self.fd], [], [], 300)[0], self.screen
            self.screen += os.read(self.fd, 1 << 16).decode(errors="replace")
        self.seen = self.screen.index(text, self.seen) + len(text)

    def answer(self, question, text):
        self.expect(question)
        os.write(self.fd, text.encode() + b"\n")

    def finish(self, text):
        self.expect(text)
        code = self.process.wait()
        os.close(self.fd)
        return code


def test_a_terminal_is_asked_for_passphrases_which_it_never_shows(cli):
    making = Terminal(cli, "keygen", "locked")
    making.answer("(empty for none):", "correct horse")
    making.answer("confirmation:", "correct horse")
    assert making.finish("Wrote locked") == 0
    removing = Terminal(cli, "passphrase", "locked", "--remove")
    removing.answer("Passphrase for locked:", "wrong horse")
    removing.answer("Passphrase for locked:", "correct horse")
    assert removing.finish("no passphrase") == 0
    assert "horse" not in making.screen + removing.screen and "Wrong passphrase" in removing.screen


def test_a_terminal_gets_a_progress_bar_and_is_asked_before_a_filter_deletes(cli, photos):
    adding = Terminal(cli, "add", "db", "photos")
    assert adding.finish("Added 6 photos") == 0 and "6/6" in adding.screen
    for answer, deleted in (("n", 0), ("y", 3)):
        deleting = Terminal(cli, "delete", "db", "--where", "folder=2023")
        deleting.answer("Delete 3 of 6 records?", answer)
        assert deleting.finish(f"Deleted {deleted} records") == 0
    assert cli("list", "db", "--count").stdout == "3\n"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_add_leaves_the_database_whole_and_resumes(cli, photos, key, stop):
    for number in range(6, 1500):
        Path(f"photos/{number}.jpg").write_bytes(photo(number, (24, 18)))
    with cli.start("add", "db", "photos") as process, encdb.open("db", key) as db:
        while not len(db) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(stop)
        _, said = process.communicate()
    assert process.returncode == 130 and "interrupted" in said and "Traceback" not in said
    kept = cli.json("check", "db")["records"]
    resumed = cli.json("add", "db", "photos")
    assert 0 < kept < 1500 and (resumed["unchanged"], resumed["added"]) == (kept, 1500 - kept)
