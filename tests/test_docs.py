"""The manual's examples run, and its generated page is current."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from stagewise.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_parameter_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_parameters.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for command in re.findall(r"(?:^|&& )stagewise (\w+ \S*(?:examples|\.json).*)", text, re.M):
        main(shlex.split(command))
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()
