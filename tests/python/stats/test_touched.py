"""Under `nan` and `check`, an op that touches little of a large tensor has only that read."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_simple_trace as st
from harness import command, findings, line_of

pytestmark = pytest.mark.quick
ROWS = torch.tensor([3, -2])
FROM_START = torch.tensor([3, 1022])
IS_CHOSEN = torch.zeros(1024, dtype=torch.bool).index_fill(0, ROWS, True)
EACH = FROM_START.view(2, 1).expand(2, 128)
FLAT = (EACH * 128 + torch.arange(128)).contiguous()
WRITES = {
    "rows": lambda buffer, new: buffer.__setitem__(ROWS, new),
    "mask": lambda buffer, new: buffer.__setitem__(IS_CHOSEN, new),
    "elements": lambda buffer, new: buffer.__setitem__((EACH, torch.arange(128)), new),
    "columns of a view": lambda buffer, new: buffer.t().__setitem__((slice(None), ROWS), new.t()),
    "accumulate": lambda buffer, new: buffer.index_put_((ROWS,), new, accumulate=True),
    "index_copy": lambda buffer, new: buffer.index_copy_(0, FROM_START, new),
    "index_add": lambda buffer, new: buffer.index_add_(-2, FROM_START, new),
    "scatter": lambda buffer, new: buffer.scatter_(0, EACH, new),
    "scatter_add": lambda buffer, new: buffer.scatter_add_(0, EACH, new),
    "scatter_reduce": lambda buffer, new: buffer.scatter_reduce_(0, EACH, new, "sum"),
    "put": lambda buffer, new: buffer.put_(FLAT, new),
    "sparse": lambda buffer, new: buffer.add_(
        torch.sparse_coo_tensor(
            FROM_START[None], new, buffer.shape, check_invariants=True, is_coalesced=True
        )
    ),
}


def large_results(calls):
    """From the second call on, since the first makes the tensor."""
    later = calls[[call["depth"] for call in calls].index(0, 1) :]
    tensors = (one for call in later for one in call["outputs"] if isinstance(one, dict))
    return [one for one in tensors if np.prod(one["shape"]) >= 1 << 16 and "form" not in one]


@pytest.fixture
def origins(capfd):
    """The lines that `check` blames in a program, which must be the same live and afterwards."""

    def run(program):
        with st.simple_trace(check=True, output="run.trace"):
            program()
        found = findings("run.trace")
        live = re.findall(r"^simple-trace: (?:Hint: )?(.*)", capfd.readouterr().err, re.MULTILINE)
        assert live == [one["message"] for one in found]
        return [(one["at"]["line"], one["certain"]) for one in found]

    return run


def line(mark):
    return line_of(f"# {mark}", __file__)


@pytest.mark.parametrize("way", WRITES)
def test_a_small_write_has_the_statistics_of_what_it_wrote_unless_norms_are_asked_for(
    recorded, way
):
    def program():
        buffer = torch.zeros(1024, 128)
        WRITES[way](buffer, torch.full((2, 128), 2.0))
        return buffer

    with recorded(nan=True) as calls:
        traced = program()
    assert torch.equal(traced, program())
    partial = [one["partial"] for one in large_results(calls) if "partial" in one]
    assert partial and all((one["norm"], one["min"]) == (32, 2) for one in partial)
    assert not any("norm" in one for one in large_results(calls))

    with st.simple_trace(nan=True, norms=True, output="whole.trace"):
        program()
    calls = list(st.load("whole.trace"))
    assert not any("partial" in one for one in large_results(calls))
    written = large_results([call for call in calls if call["depth"] == 0])[-1]
    assert (written["norm"], written["min"]) == (32, 0)


@pytest.mark.parametrize("way", [way for way in WRITES if way != "sparse"])
def test_a_nan_is_followed_through_a_small_write_and_later_healthy_ones(origins, way):
    def program():
        buffer = torch.zeros(1024, 128)
        WRITES[way](buffer, torch.full((2, 128), -1.0).log())  # the bad values
        buffer[torch.tensor([7, 8])] = torch.ones(2, 128)
        buffer[torch.tensor([7, 9])].sum().item()
        buffer[torch.tensor([3, 7])].sum().item()

    assert origins(program) == [(line("the bad values"), True)]


def test_a_nan_from_a_sparse_tensor_is_followed_through_the_write():
    with st.simple_trace(nan=True, output="run.trace"):
        WRITES["sparse"](torch.zeros(1024, 128), torch.full((2, 128), -1.0).log())[3].sum().item()
    [found] = findings("run.trace")
    assert (found["at"]["op"], found["certain"]) == ("aten::log", True)


def test_a_sum_that_overflows_in_place_is_the_origin(origins):
    def program():
        totals = torch.full((1024, 128), 3e38)
        totals.index_add_(0, FROM_START, torch.full((2, 128), 3e38))  # the overflow
        totals[3].max().item()

    assert origins(program) == [(line("the overflow"), True)]


def test_a_nan_that_was_there_before_is_not_blamed_on_the_write():
    totals = torch.zeros(1024, 128).index_fill(0, ROWS, torch.nan)
    with st.simple_trace(nan=True, output="run.trace"):
        totals.index_add_(0, FROM_START, torch.ones(2, 128))[3].sum().item()
    [found] = findings("run.trace")
    assert "was already in the data" in found["message"] and "partial: " in found["report"]


def test_placeholders_masks_and_unwritten_memory_raise_no_alarm(origins):
    def program():
        for cache in torch.full((1024, 128), torch.nan), torch.empty(1024, 128):
            for position in range(3):
                cache.index_copy_(0, torch.tensor([position]), torch.ones(1, 128))
                cache[: position + 1].sum().item()
        scores = torch.zeros(1024, 128)
        scores.index_fill_(1, torch.tensor([5]), -torch.inf)
        scores.softmax(1).sum().item()
        scores[torch.zeros(1024, dtype=torch.bool)] = 1.0

    assert origins(program) == []


def test_a_nan_that_is_written_to_a_few_weights_reaches_a_parameter(origins):
    table = torch.nn.Embedding(1024, 128)

    def program():
        table(FROM_START)
        table.weight.data[ROWS] = torch.zeros(2, 128) / 0  # the bad weights

    assert origins(program) == [(line("the bad weights"), True)]


def test_a_bad_index_raises_as_it_does_untraced(capfd):
    buffer = torch.zeros(1024, 128)
    with st.simple_trace(nan=True):
        for write in (
            lambda: buffer.index_add_(0, torch.tensor([5000]), torch.ones(1, 128)),
            lambda: buffer.index_fill_(7, ROWS, 1),
            lambda: buffer.index_put_((ROWS, ROWS, ROWS), torch.ones(2)),
            lambda: buffer.index_put_((ROWS, torch.arange(3)), torch.ones(2)),
        ):
            with pytest.raises((IndexError, RuntimeError)):
                write()
        assert st.using_simple_trace() and capfd.readouterr().err == ""


def resident_bytes_of(name):
    mapping = Path("/proc/self/smaps").read_text().partition(name)[2]
    return 1024 * int(re.search(r"Rss: +(\d+)", mapping)[1])


@pytest.mark.parametrize("take", [slice(8, 12), torch.arange(8, 12)], ids=["slice", "gather"])
def test_a_mapped_data_set_is_read_only_where_it_is_used(origins, take):
    mapped = np.memmap("samples.bin", dtype="float32", mode="w+", shape=(1 << 20, 64))
    mapped[10, 3] = np.nan

    def program():
        samples = torch.from_numpy(mapped)  # the data set
        samples.view(-1, 64).to(torch.float32)[:4].sum().item()
        samples[take].sum().item()

    assert origins(program) == [(line("the data set"), True)]
    assert resident_bytes_of("samples.bin") < mapped.nbytes / 4


def test_a_file_that_torch_maps_is_read_only_where_it_is_used(origins):
    size = 1 << 26
    np.memmap("samples.bin", dtype="float32", mode="w+", shape=size)[10] = np.nan
    kept = []

    def program():
        kept.append(torch.from_file("samples.bin", shared=True, size=size))
        kept[-1][:16].sum().item()  # uses the file

    assert origins(program) == [(line("uses the file"), True)]
    assert resident_bytes_of("samples.bin") < size


def test_partial_statistics_are_never_compared_with_whole_ones():
    for name, options in ("a", {"nan": True}), ("b", {"norms": True}):
        with st.simple_trace(output=f"{name}.trace", **options):
            torch.zeros(1024, 128).index_fill_(0, ROWS, 2)
    found = json.loads(command("diff", "a.trace", "b.trace", "--json").stdout)
    assert found["first_difference"] is None and found["not_compared"]
    assert "partial: norm=32 min=2" in command("show", "a.trace", "--norms").stdout
