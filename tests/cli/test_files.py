"""Files as people have them give the results of a clean one, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from stagewise import load

RANDOM = np.random.default_rng(1)
X, Z = RANDOM.integers(1000, 9000, 200), RANDOM.uniform(0, 30, 200).round(1)
SHOPS, Y = RANDOM.choice(["north end", "south, old"], 200), (X / 100 + Z).round(2)
TABLE = pd.DataFrame({"shop": SHOPS, "x": X, "z": Z, "y": Y})
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
FIT = "fit {} --target y --n-estimators 10 --out model.json"


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def predict(run, name, flags=""):
    status, output, messages = run(f"predict model.json {name} {flags}")
    assert status == 0, messages
    return pd.read_csv(io.StringIO(output))["prediction"].tolist()


@pytest.fixture
def right(run):
    assert run(FIT.format(write("clean.csv", CLEAN)))[0] == 0
    return predict(run, "clean.csv")


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def workbook():
    TABLE.to_excel(content := io.BytesIO(), index=False, startrow=2)
    return content.getvalue()


def spelt(row, header="shop,x,z,y"):
    return "\n".join([header, *(row.format(*cells) for cells in TABLE.itertuples(index=False))])


FILES = {
    "data.csv.gz": lambda: gzip.compress(CLEAN.encode()),
    "data.csv.bz2": lambda: bz2.compress(CLEAN.encode()),
    "data.csv.xz": lambda: lzma.compress(CLEAN.encode()),
    "data.zip": lambda: zipped(**{"data.csv": CLEAN, "__MACOSX/._data.csv": "x"}),
    "data.xlsx": workbook,
    "spaces.txt": lambda: spelt('  "{}"   {:6} \t{} {} ', " shop x   z  y"),
    "numpy.txt": lambda: spelt('"{}" {} {} {}', "# shop x z y"),
    "padded.csv": lambda: spelt('"{}", {}, "{}", {}', 'shop, "x", z, y'),
    "units.csv": lambda: spelt('"{}",{} km,{}kg,{}'),
    "fenced.csv": lambda: f"```csv\n# Sales, by shop, day, till, hour\n{CLEAN}# the end\n```\n",
    "trailing.csv": lambda: spelt('"{}",{},{},{},'),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file(name, right, run):
    write(name, FILES[name]())
    status, _, messages = run(FIT.format(name))
    assert status == 0, messages
    assert predict(run, name) == predict(run, "clean.csv") == right


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:300], "damaged"),
        ("a.xlsx", CLEAN, "damaged"),
        ("a.zip", zipped(a="1", b="2"), "one text file"),
        ("a.xls", "x", "Cannot read .xls"),
        ("a.txt", "% notes\n@RELATION a\n@attribute y real\n@data\n1\n", "ARFF"),
        ("a.txt", "1 1:0.5 4:2\n0 2:1 3:1\n", "libsvm"),
        ("a.csv", CLEAN.split("\n", 1)[1], "--no-header"),
        ("a.csv", 'y,note\n1,a\n2,"b\n3,c\n4,d\n', "line 3 of a.csv has a quote"),
        ("a.csv", 'y,note\n1,"5 inch\n2,b\n3,"6 inch\n4,d\n', "line 2 of a.csv has a quote"),
        ("a.csv", (CLEAN * 9).encode() + b"S\xe8te,1,1,1\n", "--encoding"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_named(name, content, message, run):
    status, _, messages = run(FIT.format(write(name, content)))
    assert status == 1
    assert message in messages


@pytest.mark.parametrize("level", ['5" nail', '"two\r\nlines, ""quoted"""', '"a\rb"'])
@pytest.mark.parametrize("encoding", ["", "--encoding cp1252"])
def test_quotes_never_lose_a_row(level, encoding, run):
    write("data.csv", spelt(level + ",{1},{2},{3},", '"the\rshop",x,z,y') + "\nb,1,1,1,")
    assert "201 rows" in run(f"{FIT.format('data.csv')} {encoding}")[2]
    expected = level if level[0] != '"' else level[1:-1].replace('""', '"')
    assert load("model.json").schema_.column(0).levels == (expected,)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (f"Total,{X.sum()},{Z.sum():.1f},{Y.sum():.2f}", "totals"),
        (f",Grand total,,{Y.mean():.2f}", "totals"),
        (f"Total,{X.sum()},,", "totals"),
        (f"Yhteensä,{X.sum()},,{Y.sum():.0f}", "totals"),
        ("north end,5000,3,NA\nnorth end,Source: tills,,", "2 rows"),
    ],
)
def test_rows_that_teach_nothing_are_left_out(rows, said, right, run):
    expected = run("evaluate model.json clean.csv")[1]
    assert said in run(FIT.format(write("data.csv", CLEAN + rows)))[2]
    assert predict(run, "clean.csv") == right
    _, output, messages = run("evaluate model.json data.csv")
    assert (output, said in messages) == (expected, True)


def test_a_name_is_never_a_pattern(right, run):
    write("data.csv", CLEAN.replace("shop,x,z", "^s$,*,^x$"))
    assert run(FIT.format("data.csv") + " --missing -1")[0] == 0
    assert predict(run, "data.csv", "--id ^s$") == right


def test_total_may_be_a_level(run):
    assert "to 200 rows" in run(FIT.format(write("a.csv", spelt("Total,{1},{2},{3}"))))[2]


def test_a_model_remembers_that_there_is_no_header(right, run):
    rows = TABLE[["y", "shop", "x", "z"]]
    rows.to_csv("bare.data", header=False, index=False)
    assert run("fit bare.data --no-header --target 1 --n-estimators 10 --out model.json")[0] == 0
    rows.iloc[:, 1:].to_csv("new.data", header=False, index=False)
    assert predict(run, "bare.data") == predict(run, "new.data") == right
    assert "200 rows" in run("evaluate model.json bare.data")[1]
    assert "needs 3 or 4" in run("predict model.json", write("short.data", "1,2\n"))[2]


def test_spaces_then_a_tab_part_a_file_with_no_header(run):
    write("cars.data", spelt('{3}   {1}   {2}\t"{0}"', "")[1:])
    messages = run("fit cars.data --no-header --target 1 --n-estimators 2")[2]
    assert "number: '2', '3'" in messages


def test_classes_keep_their_unit(run):
    TABLE.assign(y=np.where(Y > 60, "36 months", "60 months")).to_csv("a.csv", index=False)
    run(FIT.format("a.csv"))
    assert set(predict(run, "a.csv")) == {"36 months", "60 months"}


def test_later_files_need_no_flags(run):
    days = [f"{row % 12 + 1:02}/03/2024" for row in range(200)]
    table = TABLE.assign(day=days, z=TABLE["z"].mask(X > 8000, -999), y=Y * 100)
    table["x"] = [f"{x:,}".replace(",", ".") for x in X]
    table.to_csv("data.tsv", sep="\t", decimal=",", index=False)
    assert run(FIT.format("data.tsv") + " --missing -999 --date-format %d/%m/%Y")[0] == 0
    model = load("model.json")
    expected = model.predict({"shop": None, "x": 8000, "z": None, "day": "2024-03-01"})
    write("new.tsv", "shop\tx\tz\tday\ty\nNA\t8.000\t-999\t01/03/2024\t9.000\n")
    assert predict(run, "new.tsv") == pytest.approx(expected.tolist(), rel=1e-15)
    assert model.predict({"shop": "", "x": "8.000", "z": -999.0, "day": "01/03/2024"}) == expected
    evaluation = model.evaluate(pd.read_csv("new.tsv", sep="\t", dtype=str), [9000])
    assert run("evaluate model.json new.tsv")[1] == f"{evaluation}\n"
    assert run("explain model.json new.tsv")[0] == 0


def test_every_row_gets_a_line(right, run):
    assert len(predict(run, write("new.csv", "shop,x,z\n,,\na,1000,1\n\n,,\n"))) == 3
    assert run("predict model.json clean.csv --id shop --out out.parquet")[0] == 0
    written = pl.read_parquet("out.parquet")
    assert written["shop"].to_list() == SHOPS.tolist()
    assert written["prediction"].to_list() == pytest.approx(right, rel=1e-15)


def test_a_column_that_gives_the_target_away_is_warned_of(run):
    assert "Warning" not in run(FIT.format(write("a.csv", CLEAN)))[2]
    TABLE.assign(tax=(0.2 * Y).round(1)).to_csv("a.csv", index=False)
    assert "all but equals 'tax'" in run(FIT.format("a.csv"))[2]
    TABLE.assign(y=Y > 60, status=np.where(Y > 60, "paid", "open")).to_csv("a.csv", index=False)
    assert "all but equals 'status'" in run(FIT.format("a.csv"))[2]
    TABLE.assign(y=Z > 20, z=X % 7, paid=(Z > 20) * Y).to_csv("a.csv", index=False)
    assert "all but equals 'paid'." in run(FIT.format("a.csv"))[2]


def program(line, environment, **options):
    command = [sys.executable, "-m", "stagewise", *line.split()]
    return subprocess.run(command, env=os.environ | environment, check=False, **options)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs resource limits")
def test_a_short_write_is_an_error(right):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with open("out.csv", "wb") as out:
        options = {"stdout": out, "stderr": subprocess.PIPE, "preexec_fn": limit}
        done = program("predict model.json clean.csv", {"PYTHONUNBUFFERED": "1"}, **options)
    assert done.returncode == 1
    assert done.stderr.count(b"\n") == 1


def test_any_class_prints_on_any_console(run):
    TABLE.assign(y=np.where(Y > 60, "Łódź", "東京")).to_csv("a.csv", index=False)
    done = program(FIT.format("a.csv"), {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0
    assert b"\\u0141" in done.stdout


def write_parts(folder, keys, name="0.parquet"):
    for number, key in enumerate(keys):
        Path(f"{folder}/k={key}").mkdir(parents=True)
        TABLE.assign(y=Y + 50 * number).to_parquet(f"{folder}/k={key}/{name}")


@pytest.mark.parametrize(
    ("keys", "levels"),
    [
        (["01234", "1234"], ("01234", "1234")),
        (["2A", "13", "75"], ("13", "2A", "75")),
        (["a%2Fb", "c"], ("a/b", "c")),
        ([1, 2, "__HIVE_DEFAULT_PARTITION__"], ()),
    ],
)
def test_folder_keys_are_typed_once(keys, levels, run):
    write_parts("x=1/data", keys, "000000_0")
    assert run(FIT.format("x=1/data"))[0] == 0
    model = load("model.json")
    assert model.schema_.names == ("shop", "x", "z", "k")
    assert model.schema_.column(3).levels == levels
    assert model.relative_influence()["x"] > 0 < model.relative_influence()["k"]
    assert len(predict(run, "x=1/data")) == 200 * len(keys)


@pytest.mark.parametrize("data", ["data", "data/k=1"])
def test_a_delta_table_is_refused(data, run):
    write_parts("data", [1, 2])
    Path("data/_delta_log").mkdir()
    assert "Delta Lake" in run(FIT.format(data))[2]


def test_parquet_from_pandas_is_read_as_pandas_reads_it(run):
    table = TABLE.assign(
        month=pd.period_range("2001-01", periods=200, freq="M"),
        seen=pd.date_range("2024-01-01", periods=200, freq="5h", tz="+05:30"),
        **{"^x$": Z},
    ).set_axis(pd.MultiIndex.from_arrays([X, Y]))
    table.to_parquet("data.parquet")
    status, _, messages = run(FIT.format("data.parquet"))
    assert status == 0, messages
    model = load("model.json")
    assert list(model.column_kinds_.values())[3:] == ["date", "date", "number"]
    assert_array_equal(
        np.round(predict(run, "data.parquet", "--id seen"), 9), model.predict(table).round(9)
    )


def test_parquet_from_duckdb(run):
    query = "select uuid() as key, [x, 1] pair, interval 3 day wait, * from frame"
    with duckdb.connect() as connection:
        connection.register("frame", pl.from_pandas(TABLE).to_arrow())
        connection.sql(f"copy ({query}) to 'data.parquet'")
        [(key,)] = connection.sql("select key::text from 'data.parquet' limit 1").fetchall()
    assert "'wait'" in run(FIT.format("data.parquet") + " --drop key --drop pair")[2]
    assert run(FIT.format("data.parquet") + " --drop key --drop pair --drop wait")[0] == 0
    output = run("predict model.json data.parquet --id key --id pair")[1]
    assert output.splitlines()[1].startswith(f'{key},"[{X[0]}, 1]",')
