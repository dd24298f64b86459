import re

import pytest

from tests.manual import examples, run_examples
from tests.reference import ROOT
from tests.surface import commands

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, cli):
    run_examples(page.read_text(), str(page), cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_flags_exist(page):
    known = {
        f"kmedist {name} {spelling}"
        for name, command in commands().items()
        for each in command.params
        for spelling in (*each.opts, *each.secondary_opts)
    }
    for command, rest in re.findall(
        r"^kmedist (\w+) +((?:\S+ +)*?\S*)(?: &&.*| +#.*)?$", page.read_text(), re.MULTILINE
    ):
        flags = [word for word in rest.split() if re.fullmatch(r"--?[a-zA-Z][\w-]*", word)]
        assert [flag for flag in flags if f"kmedist {command} {flag}" not in known] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
