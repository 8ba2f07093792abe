"""The manual's examples run, and its generated pages are current."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib import pyplot

from stagewise.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    pyplot.close("all")
    pyplot.switch_backend("agg")
    yield tmp_path
    pyplot.close("all")


def test_tutorial_shows_what_its_code_prints(workplace):
    script = runpy.run_path(str(ROOT / "docs" / "make_tutorial.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](workplace)
    drawn, kept = (sorted((top / "images").iterdir()) for top in (workplace, ROOT / "docs"))
    assert {path.name for path in drawn} <= {path.name for path in kept}


def test_tutorials_rows_are_those_of_the_reference_results():
    examples, reference = ROOT / "examples", ROOT / "tests" / "reference"
    pima = pd.read_csv(examples / "pima.csv").join(pd.read_csv(examples / "pima_folds.csv"))
    assert pima.equals(pd.read_csv(reference / "pima.csv"))
    assert pd.read_csv(examples / "toy.csv").equals(pd.read_csv(reference / "toy.csv"))


def test_parameter_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_parameters.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, workplace):
    text, names = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for command in re.findall(r"(?:^|&& )stagewise (\w+ \S*(?:examples|\.json).*)", text, re.M):
        main(shlex.split(command))
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()
