"""Times fitting beside other libraries, prints the tables, and draws the README's chart.

The settings are those of `libraries.py`, and times include binning. The libraries take turns, each
in a process of its own. A time is the median of seven runs if our fit takes under 0.1 s, of three
if under 2 s, and otherwise of one. On few test rows, a loss is a mean over eight seeds. Memory is
the peak beyond the input. A command is a new process, beside a script that reads the file with
pandas, fits the peer and pickles it.

With `--only`, it times just the rows whose names match a pattern.
"""

import argparse
import compileall
import re
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from comparison import Comparison, compare, draw_chart, summarise
from fitting import run_row
from libraries import LIBRARIES
from markdown_table import print_table
from matrix import list_rows
from scaling import measure_growth
from timing import Subprocess

_DOCS = Path(__file__).parents[1] / "docs"


def _publish(groups: dict[str, dict[str, Comparison]], threads: int) -> None:
    cells = {}
    for group, comparisons in groups.items():
        rows = {row: comparison.cells() for row, comparison in comparisons.items()}
        cells |= {f"**{group}**": dict.fromkeys(next(iter(rows.values())), "")} | rows
    lists = {group: list(comparisons.values()) for group, comparisons in groups.items()}
    print_table("Summary", {group: summarise(rows) for group, rows in lists.items()})
    print_table("Every fit", cells)
    draw_chart(lists, threads, _DOCS / "images" / "speed.png")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with index.json")
    parser.add_argument("--fashion", type=Path, help="that of Debian's dataset-fashion-mnist")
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
                print(row, *comparison.cells().values(), sep=" | ", file=sys.stderr)
        if options.only is None:
            _publish(groups, threads)
            print_table("Ten times the job", measure_growth(processes["stagewise"], threads, seed))


if __name__ == "__main__":
    main()
