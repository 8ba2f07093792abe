"""Times fitting beside other libraries, and writes the results into `docs/performance.md`.

With `--only`, it times the rows whose names match a pattern, and only prints them.
"""

import argparse
import compileall
import re
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from chart import draw_chart
from contest import run_row
from contestant import Contestant
from libraries import LIBRARIES
from markdown_table import format_table
from matrix import list_rows
from scaling import measure_growth
from verdicts import Verdict, judge, summarise

_DOCS = Path(__file__).parents[1] / "docs"


def _write_part(name: str, text: str) -> None:
    """Replace what stands between a pair of marks in the page."""
    page, start, end = _DOCS / "performance.md", f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, rest = page.read_text("utf-8").split(start)
    page.write_text(f"{before}{start}\n{text}\n\n{end}{rest.split(end)[1]}", "utf-8")


def _publish(groups: dict[str, dict[str, Verdict]], threads: int) -> None:
    cells = {}
    for group, verdicts in groups.items():
        own = {row: verdict.cells() for row, verdict in verdicts.items()}
        cells |= {f"**{group}**": dict.fromkeys(next(iter(own.values())), "")} | own
    summary = summarise([verdict for own in groups.values() for verdict in own.values()])
    _write_part("fits", f"{summary}\n\n{format_table(cells)}")
    lists = {group: list(verdicts.values()) for group, verdicts in groups.items()}
    draw_chart(lists, threads, _DOCS / "images" / "speed.png")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with index.json")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--only", metavar="PATTERN")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # pip does this for the peers, but not for an editable install.
    compileall.compile_dir(Path(find_spec("stagewise").origin).parent, quiet=1)
    settings, groups = (options.threads, options.seed), {}
    with ExitStack() as stack:
        contestants = {name: stack.enter_context(closing(Contestant())) for name in LIBRARIES}
        for group, rows in list_rows(options.data, options.fashion).items():
            for row in (row for row in rows if re.search(options.only or "", str(row))):
                verdict = judge(run_row(row, contestants, *settings))
                groups.setdefault(group, {})[str(row)] = verdict
                print(row, *verdict.cells().values(), sep=" | ", flush=True)
        if options.only is None:
            _publish(groups, options.threads)
            _write_part("growth", format_table(measure_growth(contestants["stagewise"], *settings)))


if __name__ == "__main__":
    main()
