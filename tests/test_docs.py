import re
import shlex

import pytest

import encdb
from encdb.cli import main
from tests.examples import ROOT, blocks, run_page

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_run(page, tmp_path):
    run_page(ROOT / page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads(path, anchor):
        target = page.parent / path if path else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    assert [link for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose) if not leads(*link)] == []


def test_every_command_on_any_page_parses():
    script = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"^(?:\w+=\S+ )*encdb (\w+)(.*?)(?: [&|>].*)?$", script, re.M)
    assert len(commands) > 20
    for name, arguments in commands:
        main.commands[name].make_context(name, shlex.split(arguments, comments=True))


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_cli_page_has_each_command_with_exactly_its_options():
    rows = re.findall(r"^\| `(\w+) [A-Z].*\|(.*)\|$", (ROOT / "docs/cli.md").read_text(), re.M)
    documented = {name: set(re.findall(r"`(-.*?)`", options)) for name, options in rows}
    actual = {
        name: {(each.secondary_opts or each.opts)[-1] for each in command.params if each.opts[0][0] == "-"} - {"--key"}
        for name, command in main.commands.items()
    }
    assert documented == actual


def test_the_api_page_names_everything_public():
    names = [
        *encdb.__all__,
        *(f"db.{name}" for name in dir(encdb.Database)),
        *(f"host.{name}" for name in dir(encdb.Host)),
    ]
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if "._" not in name and not re.search(rf"`{name}\b", page)] == []
