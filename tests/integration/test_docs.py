"""The manual's examples run, its links resolve, and its reference is current and complete."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import stagewise
from stagewise import plot
from stagewise.cli.main import commands, load_command, main

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TOOLS = ROOT / "docs" / "tools.md"
OPTIONAL = {"lightgbm", "mlflow", "optuna", "pyspark", "shap", "tl2cgen", "treelite", "xgboost"}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    pyplot.close("all")
    pyplot.switch_backend("agg")
    yield tmp_path
    pyplot.close("all")


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def test_tutorial_shows_what_its_code_prints(workplace):
    script = runpy.run_path(str(ROOT / "docs" / "make_tutorial.py"))
    assert read("tutorial.md") == script["render"](workplace)
    drawn, kept = (sorted((top / "images").iterdir()) for top in (workplace, ROOT / "docs"))
    assert {path.name for path in drawn} <= {path.name for path in kept}


def test_tutorials_rows_are_those_of_the_reference_results():
    examples, reference = ROOT / "examples", ROOT / "tests" / "reference"
    pima = pd.read_csv(examples / "pima.csv").join(pd.read_csv(examples / "pima_folds.csv"))
    assert pima.equals(pd.read_csv(reference / "pima.csv"))
    assert pd.read_csv(examples / "toy.csv").equals(pd.read_csv(reference / "toy.csv"))


def test_generated_pages_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["render"]().items():
        assert read(page) == text, "Run python docs/make_reference.py."


def test_the_reference_has_every_public_name():
    text, X, y = read("reference.md"), pd.DataFrame({"x": range(8)}), np.arange(8) % 2
    models = [
        stagewise.GradientBoostingRegressor(n_estimators=1).fit(X, y),
        stagewise.GradientBoostingClassifier(n_estimators=1).fit(X, y),
        stagewise.GradientBoostingRanker(n_estimators=1).fit(X, y, groups=0 * y),
        stagewise.GradientBoostingSurvival(n_estimators=1).fit(X, np.c_[y + 1, y]),
    ]
    wanted = {*stagewise.__all__, *(f"plot.{name}" for name in plot.__all__)}
    for model in models:
        wanted |= {name for name in dir(model) if not re.match(r"_|set_\w+_request", name)}
        wanted -= model.get_params().keys()
    assert wanted - set(re.findall(r"`([\w.]+)`", text)) == set()

    several = stagewise.GradientBoostingRegressor(n_estimators=1).fit(X, np.c_[y, y])
    confusion = stagewise.confusion_report(y, y)
    for report, described_elsewhere in [
        (models[0].evaluate(X, y), ()),
        (models[1].evaluate(X, y), dir(confusion)),
        (models[2].evaluate(X, y, groups=0 * y), ()),
        (models[3].evaluate(X, np.c_[y + 1, y]), ()),
        (several.evaluate(X, np.c_[y, y]), ("rmse", "mae", "r2")),
        (confusion, ()),
    ]:
        entry = text.split(f"### `{type(report).__name__}`")[1].split("\n#")[0]
        fields = {name for name in dir(report) if name[0] != "_"} - {*described_elsewhere}
        fields = {name for name in fields if not callable(getattr(report, name))}
        assert fields - set(re.findall(r"`(\w+)`", entry)) == set()


def test_the_reference_has_every_flag():
    sections = {
        part.split()[0].strip("`"): part for part in read("flags.md").split("## `stagewise")
    }
    for name in commands.commands:
        flags = {flag for one in load_command(name).params for flag in one.opts if flag[0] == "-"}
        assert flags - set(re.findall(r"--[\w-]+", sections[name])) == set()


def skip_without_packages(code):
    for name in OPTIONAL.intersection(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)):
        if find_spec(name) is None:
            pytest.skip(f"{name} is not installed.")
        if name == "pyspark" and not (shutil.which("java") or os.environ.get("JAVA_HOME")):
            pytest.skip("Spark needs Java.")


@pytest.mark.parametrize("page", [one for one in PAGES if one != TOOLS], ids=lambda page: page.name)
def test_examples_run(page, workplace):
    names = {}
    for language, code in blocks(read(page)):
        assert language in ("python", "sh", "text", "dockerfile"), "This block would not be run."
        if language == "python":
            skip_without_packages(code)
            exec(code, names)
        elif language == "sh":
            for command in re.findall(r"(?:^|&& )stagewise (.*)", code, re.MULTILINE):
                main(shlex.split(command))


@pytest.mark.parametrize(
    "section", read(TOOLS).split("\n## ")[1:], ids=lambda text: text.splitlines()[0].split()[-1]
)
def test_each_tools_example_runs(section, workplace):
    """Each has a process of its own, since these tools leave threads, sockets and settings."""
    opening = read(TOOLS).split("\n## ")[0]
    script = "\n".join(code for _, code in blocks(opening + section))
    skip_without_packages(script)
    local = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MPLBACKEND": "agg",
        "PYSPARK_PYTHON": sys.executable,
        "PYSPARK_SUBMIT_ARGS": "--master local[1] --conf spark.ui.enabled=false pyspark-shell",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    subprocess.run([sys.executable, "-c", script], env=os.environ | local, check=True, timeout=600)


def anchors(page):
    prose = re.sub(r"^```.*?^```$", "", read(page), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+\.md)", read(ROOT / "README.md")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - listed == {"README.md"}
