"""Writes `parameters.md` from the parameters' declarations."""

from collections import defaultdict
from pathlib import Path

from stagewise.estimators.loading import ESTIMATORS
from stagewise.params.declaration import parameters_of
from stagewise.params.settings import AUTOMATIC

PAGE = Path(__file__).with_name("parameters.md")


def _table(*rows: list[str]) -> str:
    lines = rows[0], ["---"] * len(rows[0]), *rows[1:]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render() -> str:
    """Return the page."""
    rows, kinds = [], list(ESTIMATORS.values())
    for name in dict.fromkeys(name for kind in kinds for name in parameters_of(kind)):
        variants = defaultdict(list)
        for kind in kinds:
            if name in parameters_of(kind):
                short = kind.__name__.removeprefix("GradientBoosting").lower()
                variants[parameters_of(kind)[name]].append(short)
        for one, owners in variants.items():
            note = f" ({', '.join(owners)})" * (len(owners) < len(kinds))
            rows.append([f"`{name}`{note}", f"`{one.default!r}`", one.accepted, one.help])
    automatic = [
        [f"`{name}`", *(f"`{values[name]}`" for values in AUTOMATIC.values())]
        for name in AUTOMATIC["newton"]
        if name != "n_estimators"
    ]
    return (
        "<!-- Written by make_parameters.py from the declarations in the source. -->\n"
        "# Parameters\n\n"
        "All are keyword-only. Each is also a flag of `stagewise fit`, such as `--max-depth 4`.\n\n"
        + _table(["Parameter", "Default", "Takes", "Meaning"], *rows)
        + '\n## What `"auto"` becomes\n\n'
        "After a fit, `params_` holds the values that were used. With `newton`, these hold once "
        "`n_estimators` is a number; otherwise [the recipe](automatic.md) chooses them. The other "
        f"methods fit {AUTOMATIC['friedman']['n_estimators']} rounds. "
        "[Some losses](losses.md#regression) have values of their own.\n\n"
        + _table(["Parameter", *(f"`{method}`" for method in AUTOMATIC)], *automatic)
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
