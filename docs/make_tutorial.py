"""Runs the tutorial's code, and rewrites the outputs and pictures that follow each block.

Run it from the repository's root.
"""

import contextlib
import io
import re
from pathlib import Path

from matplotlib import pyplot
from PIL import Image

PAGE = Path(__file__).with_name("tutorial.md")
_STEP = re.compile(
    r"(?P<block>```python\n(?P<code>.*?)```\n)(?:\n```text\n.*?```\n)?"
    r"(?P<link>\n!\[[^\]]*\]\((?P<picture>[^)]+)\)\n)?",
    re.DOTALL,
)


def render(folder: Path) -> str:
    """Return the page with what its code prints now, and save its pictures under `folder`."""
    names: dict[str, object] = {}

    def run(step: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(step["code"], names)
        if step["picture"]:
            _save_figure(folder / step["picture"])
        lines = [line.rstrip() for line in printed.getvalue().splitlines()]
        output = "\n".join(["", "```text", *lines, "```", ""]) if lines else ""
        return step["block"] + output + (step["link"] or "")

    return _STEP.sub(run, PAGE.read_text(encoding="utf-8"))


def _save_figure(path: Path) -> None:
    """Save the one open figure, with a palette to keep the file small."""
    (number,) = pyplot.get_fignums()
    pyplot.figure(number).savefig(full := io.BytesIO(), format="png", dpi=110)
    pyplot.close(number)
    path.parent.mkdir(exist_ok=True)
    Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        path, optimize=True
    )


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    PAGE.write_text(render(PAGE.parent), encoding="utf-8")
