"""Each raw score before the first tree: its intercept and any offset. Exposures come with them."""

import math
from collections.abc import Sequence

from stagewise.data.cell_formats import TableFormat
from stagewise.data.columns import NUMBER
from stagewise.export.plan import Plan
from stagewise.export.sql.cells import read_numbers
from stagewise.export.sql.dialect import Dialect, Field
from stagewise.export.sql.names import as_names
from stagewise.export.sql.splits import score_name

EXPOSURE = "exposure"


def read_starts(
    dialect: Dialect, plan: Plan, offset: str | Sequence[str] | None, exposure: str | None
) -> dict[str, str]:
    """Return the columns that a query's first step makes for the scores."""
    model, n_outputs = plan.model, plan.model.forest.n_outputs
    offsets, exposures = as_names("offset", offset), as_names("exposure", exposure)
    for name, given, is_needed in (
        ("offset", offsets, model.needs_offset),
        ("exposure", exposures, model.needs_exposure),
    ):
        if is_needed and not given:
            raise ValueError(f"The model was fitted with an {name}. Name its column as the {name}.")
    if len(offsets) == 1 and plan.outputs.kind != "class":
        offsets *= n_outputs
    if len(offsets) not in (0, n_outputs):
        raise ValueError(
            f"offset must name a column for each of the model's {n_outputs:,} raw scores, but "
            f"names {len(offsets):,}."
        )
    if exposure is not None and not (plan.takes_exposure and len(exposures) == 1):
        raise ValueError(
            "exposure is one column that multiplies a mean, so it needs a regressor with a log "
            "link, such as 'poisson'."
        )

    def read(name: str, above: float, wanted: str) -> str:
        field = Field(name, NUMBER, name, TableFormat(model.schema.format.columns))
        value, (low, high) = read_numbers(dialect, field), map(dialect.number, (above, math.inf))
        wrong = dialect.refuse(name, wanted)
        return f"CASE WHEN {value} > {low} AND {value} < {high} THEN {value} ELSE {wrong} END"

    columns = {EXPOSURE: read(exposures[0], 0.0, "positive numbers")} if exposures else {}
    for output, intercept in enumerate(model.forest.intercept.tolist()):
        known = [read(name, -math.inf, "finite numbers") for name in offsets[output : output + 1]]
        columns[score_name(output)] = " + ".join([dialect.number(intercept), *known])
    return columns
