"""Times fitting beside other libraries, and writes the results into `docs/performance.md`.

With `--only`, it times the rows whose names match a pattern, and only prints them.
"""

import argparse
import compileall
import re
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from comparison import Comparison, compare, draw_chart, summarise
from fitting import run_row
from libraries import LIBRARIES
from markdown_table import format_table
from matrix import list_rows
from scaling import measure_growth
from timing import Subprocess

_DOCS = Path(__file__).parents[1] / "docs"


def _write_part(name: str, text: str) -> None:
    """Replace what stands between a pair of marks in the page."""
    page, start, end = _DOCS / "performance.md", f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, rest = page.read_text("utf-8").split(start)
    page.write_text(f"{before}{start}\n{text}\n\n{end}{rest.split(end)[1]}", "utf-8")


def _publish(groups: dict[str, dict[str, Comparison]], threads: int) -> None:
    cells = {}
    for group, comparisons in groups.items():
        rows = {row: comparison.cells() for row, comparison in comparisons.items()}
        cells |= {f"**{group}**": dict.fromkeys(next(iter(rows.values())), "")} | rows
    summary = summarise([comparison for rows in groups.values() for comparison in rows.values()])
    _write_part("fits", f"{summary}\n\n{format_table(cells)}")
    lists = {group: list(comparisons.values()) for group, comparisons in groups.items()}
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
    threads, seed, groups = options.threads, options.seed, {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(closing(Subprocess())) for name in LIBRARIES}
        for group, rows in list_rows(options.data, options.fashion).items():
            for row in (row for row in rows if re.search(options.only or "", str(row))):
                comparison = compare(run_row(row, processes, threads, seed))
                groups.setdefault(group, {})[str(row)] = comparison
                print(row, *comparison.cells().values(), sep=" | ", flush=True)
        if options.only is None:
            _publish(groups, threads)
            _write_part(
                "growth", format_table(measure_growth(processes["stagewise"], threads, seed))
            )


if __name__ == "__main__":
    main()
