"""Tells another library's model file from ours by its first bytes."""

import codecs
import re
from pathlib import Path

from stagewise.data.imported_columns import LIGHTGBM, XGBOOST
from stagewise.files import FilePath

_HEAD_BYTES = 4096
_STARTS = {
    LIGHTGBM: r"tree\s*\n",
    XGBOOST: r'\{\s*("version"\s*:\s*\[[^]]*\]\s*,\s*)?"learner"',
}
_RESAVE = "Load it in XGBoost, and call save_model with a name that ends in .json."
_OTHER_FORMS = {
    r"\{[LlIiU]\0*[\x01-\x20](learner|Config)": f"XGBoost's binary UBJSON. {_RESAVE}",
    r"binf": f"XGBoost's old binary format. {_RESAVE}",
    r'\{\s*"Config"': f"a snapshot of XGBoost's memory. {_RESAVE}",
    r'booster\[0\]|\[\s*\{\s*"nodeid"': "a dump of XGBoost's trees. Call save_model instead.",
    r'\{\s*"name"\s*:\s*"tree"': "LightGBM's JSON dump. Call save_model instead.",
}


def find_library(path: FilePath) -> str | None:
    """Return the library whose model a file holds, or None. Refuse their other formats."""
    with Path(path).open("rb") as stream:
        head = stream.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip().decode("latin-1")
    for pattern, form in _OTHER_FORMS.items():
        if re.match(pattern, head):
            raise ValueError(f"{path} cannot be imported, since it is {form}")
    return next((name for name, pattern in _STARTS.items() if re.match(pattern, head)), None)
