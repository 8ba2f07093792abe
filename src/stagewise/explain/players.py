"""The players among whom a prediction is divided, and how their credit reaches the columns."""

from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.schema import Schema
from stagewise.jit import Array


def find_players(schema: Schema, used: Array) -> tuple[Array, Any]:
    """Return the player of each `used` input, and a sparse matrix of players' shares by column.

    All that comes from one column is one player. An input from several is a player of its own.
    """
    owners, shares = schema.input_columns().tolist(), [sparse.eye_array(schema.n_columns)]
    for derived in schema.derived:
        for _ in range(derived.n_inputs):
            if len(derived.columns) == 1:
                owners.append(derived.columns[0])
                continue
            owners.append(schema.n_columns + len(shares) - 1)
            cells = np.zeros_like(derived.columns), derived.columns
            shares.append(sparse.coo_array((derived.shares, cells), (1, schema.n_columns)))
    playing, players = np.unique(np.array(owners)[used], return_inverse=True)
    return players, sparse.csr_array(sparse.vstack(shares))[playing]
