"""`st.table` says what `st.load` says, to each library that takes Arrow's C stream."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch_simple_trace as st
from harness import ROOT, command, findings, python

OF_RESULT = ["dtype", "shape", "device", "parameter", "role", "hash"]
OF_RESULT += ["norm", "min", "max", "mean", "nan", "posinf", "neginf"]


def first_tensor(outputs):
    flat = [item for one in outputs or [] for item in (one if isinstance(one, list) else [one])]
    return next((item for item in flat if isinstance(item, dict)), {})


def check_against_load(path):
    table = pa.table(st.table(path))
    table.validate(full=True)
    calls = list(st.load(path))
    assert calls
    for row, call in zip(table.to_pylist(), calls, strict=True):
        assert row.pop("recording") == os.fsencode(Path(path).absolute()).decode(errors="replace")
        result = first_tensor(call["outputs"])
        assert row == {name: (result if name in OF_RESULT else call).get(name) for name in row}
    return table


@pytest.mark.quick
@pytest.mark.parametrize(
    "options", [{"norms": True, "hashes": True}, {"shapes": False, "where": False}]
)
def test_each_row_is_a_call_with_its_first_result(options):
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    path = os.fsdecode(b"ein Lauf \xc3\xbc\xff.trace")
    with st.simple_trace(output=path, **options):
        for _ in range(12):
            model(torch.randn(3, 2, 8)).sum().backward()
            optimizer.step()
        with torch.profiler.record_function("a 'label' ü"):
            torch.tensor([1.0, -1, 0]).log().split(1)
        ThreadPoolExecutor(1).submit(torch.zeros, 0).result()
        with pytest.raises(RuntimeError):
            torch.ones(3).view(2)
    assert len(check_against_load(path).to_batches()) > 1


@pytest.mark.quick
@pytest.mark.parametrize("name", ["version1", "version2_failed", "version3_partial"])
def test_every_format_makes_a_table(name):
    check_against_load(ROOT / f"tests/fixtures/{name}.trace")


def test_a_call_that_outlasts_very_many_others_comes_after_them(op_library):
    library = op_library("tables")
    library.define("long(Tensor x) -> Tensor")
    library.impl("long", lambda x: torch._foreach_neg([x] * 180_000)[0], "CPU")
    with st.simple_trace(output="run.trace"):
        torch.ops.tables.long(torch.ones(1)).abs()
    frame = pl.DataFrame(st.table("run.trace"))
    assert frame["index"].sort().to_list() == list(range(len(frame))) and frame["returned"].all()
    outermost = frame.with_row_index("row").filter(depth=0)
    assert outermost["op"].to_list() == ["aten::ones", "tables::long", "aten::abs"]
    assert outermost["row"][1] > 180_000
    loaded = [call["index"] for call in st.load("run.trace")]
    assert sorted(loaded) == list(range(len(frame)))
    assert loaded.index(outermost["index"][1]) > 180_000


def test_duckdb_polars_and_pandas_take_a_folder_of_ranks_and_write_parquet(monkeypatch):
    Path("job").mkdir()
    for rank in "012":
        code = f"import torch; torch.full((4,), {rank}.0).log()"
        ranks = {"RANK": rank, "WORLD_SIZE": "3"}
        python(code, trace="norms,output=job/run.trace", env=ranks, warm="torch")
    calls = st.table("job", "job/run.rank0.trace")
    monkeypatch.chdir("job")
    assert duckdb.sql("select rank, op from calls where neginf > 0").fetchall() == [
        (0, "aten::log")
    ]
    duckdb.sql("copy calls to 'calls.parquet'")
    frame = pl.DataFrame(calls)
    assert frame.equals(pl.read_parquet("calls.parquet"))
    assert frame.filter(op="aten::log")["shape"].to_list() == [[4]] * 3
    in_pandas = getattr(pd.DataFrame, "from_arrow", lambda given: pa.table(given).to_pandas())(
        calls
    )
    assert list(in_pandas.groupby("rank").size()) == [len(frame) // 3] * 3

    Path("run.rank1.trace").unlink()
    with pytest.warns(UserWarning, match="rank 1 is missing"):
        st.table(".")


@pytest.mark.quick
def test_bad_files_are_refused_at_once_and_cut_or_vanished_ones_are_reported():
    Path("text").write_text("no recording")
    for given, error in ((), TypeError), (("absent",), FileNotFoundError), (("text",), ValueError):
        with pytest.raises(error):
            st.table(*given)
    whole = (ROOT / "tests/fixtures/version3.trace").read_bytes()
    Path("cut").write_bytes(whole[:-12])
    with pytest.warns(UserWarning, match="cut short"):
        assert pa.table(st.table("cut")).num_rows > 0
    Path("empty").write_bytes(whole[:256])
    with pytest.warns(UserWarning, match="cut short"):
        assert pa.table(st.table("empty")).shape == (0, 38)
    shutil.copy("cut", "vanishes")
    later = st.table("vanishes")
    Path("vanishes").unlink()
    with pytest.raises(OSError, match="vanishes"):
        pa.table(later)


def test_a_block_gives_its_recording_or_says_that_it_has_none():
    with st.simple_trace(output="run.trace", norms=True) as trace:
        torch.zeros(2).log().sum().item()
    assert trace.path == Path("run.trace").resolve()
    assert list(trace.table().to_pandas().op) == [call["op"] for call in st.load(trace.path)]
    result, done = trace.check(), command("check", "run.trace", check=False)
    assert f"{result}\n" == done.stdout and result.incomplete is None
    assert result.findings == findings("run.trace") != []
    with st.simple_trace(output="run.txt") as trace:
        torch.ones(1)
    with pytest.raises(ValueError, match="made no recording"):
        trace.table()
