"""DuckDB and PostgreSQL read text as `predict` does. SQLite and ONNX refuse what they cannot."""

import unicodedata
from dataclasses import replace

import numpy as np
import onnx_sessions
import pandas as pd
import pytest
from sql_engines import ERRORS, Engine, assert_agrees

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.data.cell_formats import TableFormat, TextFormat
from stagewise.data.derived import Lookup
from stagewise.data.parsing import ParsedTable
from stagewise.data.text.cells import MEASURES, TextCells
from stagewise.data.text.column import TextColumn
from stagewise.data.text.tokenizer import UNSPACED_SCRIPTS, tokenize
from stagewise.data.text.vocabulary import Vocabulary
from stagewise.data.values import from_array
from stagewise.data.weights import on_grid
from stagewise.export.fields import Field
from stagewise.export.onnx import write_onnx
from stagewise.export.sql import DIALECTS, start_query, write_sql
from stagewise.export.sql.cells import measure_cell, read_cells
from stagewise.export.sql.words import add_word_scores

SAMPLE = (
    "senior engineer nurse Clerk café Straße ΟΔΟΣ İzmir Москва हिन्दी 高级工程师 护士 วิศวกร 간호사 "
    "エンジニア 👍 ❤️ $ 100% it's \"quoted\" ');-- a|b back\\slash 190Nm@ -3 1,200.5 12,7"
)
WORDS = SAMPLE.split()
ODD_CELLS = [
    *[
        None,
        "",
        " ",
        "\t\n",
        "?!",
        "...",
        "engineer engineer ENGINEER",
        "Señior enginer",
        "x" * 300,
    ],
    *[
        "a\0b caf\u0065\u0301",
        "\u0301a",
        "a\ufe0fb",
        "👨‍👩‍👧",
        "高级abc工程，师12",
        "٣٤ ²½ Ⅷ ⓐⒶ",
        "ǅ ẞ ﬁ",
    ],
    *["-5", " -5", "A-12 -7 --8", "\t-5", "1-2-3", "1,234,567.8", "0,123", "1.2.3", "1,23,456"],
    *["1.234,5 7. .5", "007", "-0", "9" * 400, "-" + "9" * 400, "0." + "0" * 400 + "1"],
    *["9007199254740993 0.1000000000000000055511151231257827", "\u3000 padded\u00a0\x1f"],
]


@pytest.fixture(params=["duckdb", "postgresql"])
def engine(request):
    engine = Engine(request.param)
    yield engine
    engine.connection.close()


def frame(cells):
    return pd.DataFrame({"title": pd.Series(cells, dtype=object)})


def make_titles(n_rows=500, seed=0):
    """Return common, rare and unique titles, and a target that their words and numbers decide."""
    random = np.random.default_rng(seed)
    effects = np.random.default_rng(0).normal(size=len(WORDS))
    chosen = random.integers(len(WORDS), size=(n_rows, 3))
    numbers = random.integers(50, size=n_rows)
    parts = np.column_stack([numbers.astype(str), np.array(WORDS)[chosen]])
    titles = np.array([*map(" ".join, parts)], object)
    y = effects[chosen].sum(axis=1) + numbers / 15 + random.normal(size=n_rows)
    rows = (n_rows * random.random(n_rows) ** 4).astype(int)
    X, y = frame(titles[rows]).assign(age=random.normal(size=n_rows)), y[rows]
    X.loc[::25, "title"] = None
    return X, y + X["age"].to_numpy() + 3 * X["title"].isna().to_numpy()


def new_rows(X):
    seen = X["title"].dropna().unique().tolist()
    spellings = str.upper, " {} ".format, lambda one: unicodedata.normalize("NFD", one)
    cells = [*seen, *(spell(one) for spell in spellings for one in seen), *ODD_CELLS]
    cells += make_titles(200, seed=1)[0]["title"].tolist()
    return frame(cells).assign(age=np.random.default_rng(2).normal(size=len(cells)))


def text_column(model):
    column = model._model.schema.column(0)
    assert isinstance(column, TextColumn)
    return column


@pytest.fixture(scope="module")
def model():
    return GradientBoostingRegressor(n_estimators=30, n_jobs=1).fit(*make_titles())


def test_fixed_rounds(engine, model):
    column = text_column(model)
    assert column.has_hashed_levels
    assert column.vocabulary.has_ngrams
    assert column.measures
    rows = engine.storable(new_rows(make_titles()[0]))
    engine.check(model, rows)
    engine.check(model, rows, n_trees=2)


@pytest.mark.parametrize("n_estimators", [10, "auto"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_classes(engine, n_classes, n_estimators):
    X, y = make_titles()
    model = GradientBoostingClassifier(n_estimators=n_estimators, n_jobs=1)
    model.fit(X, pd.qcut(y, n_classes, labels=False))
    assert text_column(model).weights.any()
    engine.check(model, engine.storable(new_rows(X)))


def test_two_columns_of_which_one_has_no_levels(engine):
    X, y = make_titles()
    random = np.random.default_rng(3)
    X["review"] = [" ".join(random.choice(WORDS, 20)) for _ in y]
    model = GradientBoostingRegressor(n_estimators=20, n_jobs=1)
    model.fit(X, y + 5 * X["review"].str.contains("nurse"))
    review = model._model.schema.column(2)
    assert review.weights.any()
    assert not review.levels
    assert not review.vocabulary.has_ngrams
    rows = engine.storable(new_rows(X))
    engine.check(model, rows.assign(review=rows["title"].to_numpy()[::-1]))


def test_missing_codes(engine):
    X, y = make_titles()
    table_format = TableFormat({"title": TextFormat(na_is_missing=True)}, ("-999", "no nurse"))
    model = GradientBoostingRegressor(n_estimators=20, n_jobs=1)
    model.fit(ParsedTable(X, table_format), y)
    cells = ["-999", " -999\t", "no nurse", "No nurse", "NA", "", " ", None, "nurse"]
    engine.check(model, frame(cells).assign(age=0.0))


@pytest.mark.parametrize("engine", ["duckdb"], indirect=True)
@pytest.mark.parametrize("kind", ["VARCHAR COLLATE NOCASE", "VARCHAR COLLATE NOACCENT", "titles"])
def test_collations_and_enums(engine, model, kind):
    engine.store(rows := new_rows(make_titles()[0]))
    engine.run("CREATE TYPE titles AS ENUM (SELECT DISTINCT title FROM rows WHERE title NOT NULL)")
    engine.run(f"ALTER TABLE rows ALTER title TYPE {kind}")
    assert_agrees(engine.predict(model), model, rows)


def test_empty_tables_and_wrong_types(engine, model):
    engine.check(model, frame([None, None]).assign(age=0.0))
    engine.connection.execute("DELETE FROM rows")
    assert engine.predict(model).empty
    engine.store(pd.DataFrame({"title": [1], "age": [0.0]}))
    with pytest.raises(ERRORS, match="'title' must hold text"):
        engine.predict(model)


def random_cells():
    """Mix characters of every class, and those at the edges of the unspaced scripts."""
    random = np.random.default_rng(0)
    edges = [code + step for pair in UNSPACED_SCRIPTS for code in pair for step in (-1, 0, 1)]
    codes = [*range(0x500), *random.integers(0x20000, size=3000).tolist(), *edges]
    # Newer characters depend on the versions of Python and the engine.
    old = [
        one for one in map(chr, codes) if unicodedata.ucd_3_2_0.category(one) not in ("Cn", "Cs")
    ]
    pools = old, [*"".join(WORDS), " "], [*"0123456789,,..- "]
    picks = (pool[at] for pool in pools for at in random.integers(len(pool), size=12_000))
    return [*ODD_CELLS, *WORDS, *old, *map("".join, zip(*[picks] * 12, strict=True))]


@pytest.mark.parametrize("has_ngrams", [False, True])
def test_inputs_have_the_same_bits(engine, has_ngrams):
    """Trees would hide a small error, so this compares their inputs."""
    cells = engine.storable(frame(random_cells()))["title"].tolist()
    dialect, random = DIALECTS[engine.dialect], np.random.default_rng(1)
    values = from_array("title", np.array(cells, object))
    found = tokenize(TextCells.of(values).texts, has_ngrams)
    tokens = tuple(dict.fromkeys(found.spell(np.arange(len(found.hashes)))))
    weights = random.normal(size=(len(tokens), 1))
    column = TextColumn(
        (),
        tables=np.array([[0.1, 0.1]]),
        vocabulary=Vocabulary(tokens, random.integers(64, 640, len(tokens)) / 64, has_ngrams),
        weights=on_grid(weights, np.abs(weights).sum()),
        measures=MEASURES,
    )
    query, field = start_query(dialect, "rows"), Field("title", column, "title", TableFormat())
    query.add({"cell": read_cells(dialect, field)})
    add_word_scores(query, column, "cell", "0", {"score": 0})
    measures = [(name, measure_cell(dialect, "cell", name)) for name in MEASURES]
    engine.store(frame(cells))
    result = engine.run(query.finish([("score", "score"), *measures]))
    np.testing.assert_array_equal(result.to_numpy(float).T, column.inputs("title", values))


def export(plan, runtime):
    return write_onnx(plan) if runtime == "ONNX" else write_sql(plan, "rows", runtime.lower())


def check(model, rows, runtime, **options):
    if runtime == "ONNX":
        content = write_onnx(model._plan_export(options.get("n_trees")))
        onnx_sessions.assert_agrees(onnx_sessions.open_session(content), model, rows, **options)
        return
    engine = Engine(runtime.lower())
    engine.check(model, rows, **options)
    engine.connection.close()


def only_splitting(model, name, **changes):
    """Return a plan whose trees split only one input, with some `changes` to the schema."""
    plan = model._plan_export(None)
    schema, forest = replace(plan.model.schema, **changes), plan.model.forest
    names = schema.input_names()
    [number] = [at for at, one in enumerate(names) if one.endswith(name)]
    columns = np.where(forest.column < 0, forest.column, number)
    forest = replace(forest, column=columns, thresholds=(np.arange(256.0),) * len(names))
    return replace(plan, model=replace(plan.model, schema=schema, forest=forest))


@pytest.mark.parametrize("runtime", ["SQLite", "ONNX"])
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("(word score 1)", "read the words"),
        ("(number 1)", "find the number 1"),
        ("title (rows of level)", "match the hashed rare levels"),
    ],
)
def test_refusals_name_the_column_and_the_way_out(model, runtime, name, task):
    message = f"{runtime} cannot {task} .* column 'title'.*DuckDB.*text_features=None"
    with pytest.raises(ValueError, match=message):
        export(only_splitting(model, name), runtime)


@pytest.mark.parametrize("runtime", ["SQLite", "ONNX"])
def test_a_lookup_of_hashed_levels_is_refused(model, runtime):
    lookup = replace(Lookup.template([0, 1]), keys=np.zeros(1), tables=np.ones((1, 2)))
    with pytest.raises(ValueError, match="hashed rare levels of text column 'title'"):
        export(only_splitting(model, "age (rows of level)", derived=(lookup,)), runtime)


@pytest.mark.parametrize("runtime", ["SQLite", "ONNX"])
def test_text_that_the_exported_trees_do_not_read(runtime):
    X, y = make_titles()
    X["age"] = X["age"] > 0
    model = GradientBoostingRegressor(n_estimators=30, max_depth=1, learning_rate=0.5, n_jobs=1)
    model.fit(X, y + 8 * X["age"])
    check(model, X, runtime, n_trees=1)
    with pytest.raises(ValueError, match="text column 'title'"):
        export(model._plan_export(None), runtime)


@pytest.mark.parametrize("runtime", ["DuckDB", "SQLite", "PostgreSQL", "ONNX"])
@pytest.mark.parametrize("n_titles", [40, 400], ids=["plain levels", "no levels"])
def test_text_whose_words_do_not_matter_is_a_category(runtime, n_titles):
    random, rows = np.random.default_rng(0), np.arange(400) % n_titles
    titles = np.array(["".join(random.choice([*"abcdefghijklmnop"], 9)) for _ in rows], object)
    X, is_missing = frame(titles[rows]), random.random(400) < 0.1
    X.loc[is_missing, "title"] = None
    model = GradientBoostingRegressor(n_estimators=10, text_features=["title"], n_jobs=1)
    model.fit(X, rows % 2 + 3.0 * is_missing)
    assert bool(text_column(model).levels) == (n_titles == 40)
    rows = frame([*X["title"], f" {titles[0].upper()}", "unseen"])
    assert len(set(model.predict(rows))) > 1
    check(model, rows, runtime)


@pytest.mark.parametrize("runtime", ["SQLite", "ONNX"])
@pytest.mark.parametrize("text_features", [None, []])
def test_the_ways_out_work(runtime, text_features):
    X, y = make_titles()
    model = GradientBoostingRegressor(n_estimators=5, text_features=text_features, n_jobs=1)
    check(model.fit(X, y), X, runtime)


@pytest.mark.parametrize("flags", ["--to onnx", "--to sql --dialect sqlite"])
def test_the_command_refuses_with_an_ordinary_error(run, tmp_path, model, flags):
    model.save("model.json")
    status, output, message = run(f"export model.json {flags} --out exported")
    assert (status, output, len(message.splitlines())) == (1, "", 1)
    assert "text column 'title'" in message
    assert not (tmp_path / "exported").exists()
