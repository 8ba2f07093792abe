"""A peer's equal of `stagewise fit`. Usage: fit_file.py LIBRARY CLASSIFY THREADS DATA MODEL."""

import pickle
import sys
from pathlib import Path

import pandas as pd
from libraries import LIBRARIES, fit_arguments

library, classify, threads, data, out = sys.argv[1:]
rows = pd.read_csv(data, engine="pyarrow")
targets = rows.pop("target")
rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
model = LIBRARIES[library](classify == "True", int(threads))
model.fit(rows, targets, **fit_arguments(library, rows, None))
Path(out).write_bytes(pickle.dumps(model))
