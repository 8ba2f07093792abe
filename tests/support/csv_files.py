"""One table, as people save it in text files."""

import csv

import numpy as np
from tables import make_mixed


def table():
    X, y = make_mixed(400)
    X["size"] = (2000 * X["size"]).round(2).mask(np.arange(400) % 9 == 0)
    X["visit"] = X["visit"].dt.floor("D")
    X["postcode"] = np.resize(["01234", "1234", "75001"], 400)
    return X.assign(price=np.round(y + (X["postcode"] == "01234"), 3))


def write(text, name="data.csv", encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.write(text)


def clean(**options):
    return table().to_csv(**{"index": False, "lineterminator": "\n", **options})


SAVED_AS = {
    "clean": clean,
    "tabs": lambda: clean(sep="\t"),
    "semicolons": lambda: clean(sep=";", decimal=","),
    "quoted commas": lambda: clean(decimal=","),
    "excel": lambda: "\ufeff" + clean(lineterminator="\r\n"),
    "old mac": lambda: clean(lineterminator="\r"),
    "blank rows": lambda: "\n" + clean().replace("\n", "\n\n", 3) + ",,,,,,\n\n",
    "title": lambda: 'Shop visits,,,,,,\n"Exported, with price",,,,,,\n,,,,,,\n' + clean(),
    "separator hint": lambda: "sep=;\n" + clean(sep=";"),
    "R write.csv": lambda: clean(index=True, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC).replace(
        '"NA"', "NA"
    ),
    "R write.table": lambda: clean(index=True, index_label=False, sep="\t", na_rep="NA"),
    "trailing commas": lambda: clean().replace("\n", ",\n"),
    "capitals": lambda: clean().replace("price", "PRICE", 1),
    "padded": lambda: clean().replace(",", " , "),
    "thousands": lambda: clean(float_format="{:,.3f}".format),
    "day first": lambda: clean(date_format="%d/%m/%Y"),
    "month first": lambda: clean(date_format="%m/%d/%y %I:%M %p"),
    "dotted dates": lambda: clean(date_format="%d.%m.%Y %H:%M:%S"),
    "month names": lambda: clean(date_format="%b %d, %Y"),
    "iso times": lambda: clean(date_format="%Y-%m-%dT%H:%M:%S.000"),
}
