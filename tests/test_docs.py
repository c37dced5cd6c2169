"""The docs' own commands and examples run."""

import re
import shlex

import pytest
from support import ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page, cli):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link
    for line in re.findall(r"^labml-lm .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        _, name, *arguments = shlex.split(line, comments=True)
        known = cli(name, "--help").out
        assert [flag for flag in arguments if flag.startswith("--") and flag not in known] == []


@pytest.mark.parametrize("name", ["README.md", "docs/extending.md"])
def test_the_python_examples_run(name, corpus):
    write("book.txt", corpus.read_text())
    source = "\n".join(blocks(ROOT / name, "python")).replace('"max_steps": 100', '"max_steps": 3')
    scope = {"__name__": "__main__"}
    exec(source, scope)
    assert scope["run"].status == "finished"
