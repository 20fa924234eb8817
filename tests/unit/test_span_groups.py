"""A span's slices on a device group, with threads for ranks."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from swarm.errors import InputError
from swarm.model.kernels import cpu
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.parallel.threads import run_on_threads
from swarm.model.quantized.packed_slices import packed_slice
from swarm.model.quantized.packed_weight import PackedWeight, pack_codes
from swarm.model.serving.group_check import check_group_parity
from swarm.model.serving.page_pool import PagePool, PageTable
from swarm.model.serving.span_axes import SpanAxes, exchange_bytes
from swarm.settings import Parallel
from swarm.worker.serving.group import failure_board
from swarm.worker.serving.group.mirrors import Originals, apply_changes
from tests.support.tiny_models import LLAMA, tiny_config

CPU = torch.device("cpu")
TENSOR = Parallel(tensor=2)
GPT_OSS = LLAMA | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "changes", "parallel", "is_paged"),
    [
        ("gemma3_text", {}, TENSOR, True),
        ("olmo2", {}, TENSOR, True),
        ("granite", {}, TENSOR, True),
        ("qwen3_next", {}, Parallel(tensor=2, expert=2), False),
        ("gpt_oss", GPT_OSS, Parallel(expert=2), False),
    ],
)
def test_further_families_pass_the_check(family, changes, parallel, is_paged):
    check_group_parity(tiny_config(family, **changes), parallel, None, is_paged)


@pytest.mark.parametrize(
    ("family", "parallel", "quantize", "message"),
    [
        ("llama", Parallel(fsdp=2), None, "fsdp and context are for training"),
        ("llama", Parallel(tensor=2, context=2), None, "fsdp and context are for training"),
        ("llama", Parallel(tensor=4), None, "more than the model's 2 key-value heads$"),
        ("llama", Parallel(expert=2), None, "needs stacked experts"),
        ("llama", TENSOR, "int4", "o_proj.weight within a group of --quantize int4"),
        ("gpt2", TENSOR, None, "transformers has none for gpt2"),
        ("qwen3_moe", Parallel(tensor=2, expert=4), None, "more devices than the model's 4 experts"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(family, parallel, quantize, message):
    with pytest.raises(InputError, match=message):
        check_group_parity(tiny_config(family), parallel, quantize, True)


def test_the_check_finds_a_plan_that_runs_and_is_wrong():
    """Phi-3's gates and values are one matrix, whose halves are not two smaller MLPs."""
    config = tiny_config("phi3")
    config.base_model_tp_plan = {"layers.*.mlp.gate_up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
    with pytest.raises(InputError, match=r"phi3 cannot be served with tensor=2: .*other results"):
        check_group_parity(config, TENSOR, None, True)


def random_packed(rng):
    outputs, inputs = rng.randint(2, 70), rng.randint(2, 70)
    bits = rng.choice([2, 4, 8])
    form = rng.choice(["blocks", "reordered", "across rows"])
    rows, columns = (1, outputs * inputs) if form == "across rows" else (outputs, inputs)
    block = (rng.choice([1, 8, rows]) if form == "blocks" else 1, rng.choice([4, 16, columns]))
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    codes = pack_codes(torch.randint(1 << bits, (rows, columns)), bits)
    scales = (torch.rand(grid) + 0.5).to(rng.choice([torch.float32, torch.float8_e4m3fn]))
    zeros = rng.choice([1, torch.randint(4, grid, dtype=torch.uint8)])
    groups = (torch.randperm(inputs) // block[1]).int() if form == "reordered" else None
    return PackedWeight((outputs, inputs), codes, bits, scales, block, zeros, groups=groups)


def test_a_slice_of_a_packed_matrix_has_the_same_weights():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(300):
        weight = random_packed(rng)
        dimension = rng.randrange(2)
        start, stop = sorted(rng.sample(range(weight.shape[dimension] + 1), 2))
        expected = weight.dense().narrow(dimension, start, stop - start)
        assert torch.equal(packed_slice(weight, dimension, slice(start, stop)).dense(), expected)


@pytest.mark.parametrize(
    ("kind", "start", "stop"), [("int8", 24, 88), ("int8", 5, 9), ("int4", 32, 96), ("int4", 64, 104)]
)
def test_some_inputs_of_a_matrix_are_quantized_as_in_the_whole(kind, start, stop):
    weight = torch.randn(40, 104)
    whole = FrozenLinear.of(weight, None, CPU, torch.float32, kind)
    part = FrozenLinear.of(weight, None, CPU, torch.float32, kind, columns=slice(start, stop))
    assert torch.equal(part.dense(), whole.dense()[:, start:stop])


def test_sums_through_shared_memory_are_the_same_on_every_rank(tmp_path):
    if not cpu.kernels:
        pytest.skip("the kernels are not built")
    (path := tmp_path / "exchange").write_bytes(bytes(exchange_bytes(4, CPU)))
    terms = [torch.randn(4, size) for size in (1, 33, 70_001) * 5]

    def run(mesh):
        axes = SpanAxes(mesh, str(path))
        assert axes.tensor.exchange and axes.world.exchange
        return [[axis.sum(each[mesh.rank].clone()) for axis in (axes.tensor, axes.world)] for each in terms]

    for rank, sums in enumerate(run_on_threads(Parallel(tensor=2, expert=2), run)):
        for (a, b, c, d), (of_pair, of_all) in zip(terms, sums, strict=True):
            assert torch.equal(of_pair, a + b if rank < 2 else c + d) and torch.equal(of_all, a + b + c + d)


def test_a_followers_page_tables_follow_the_leaders():
    rng = random.Random(0)
    pool = PagePool(1 << 20, 1, 1, 1, CPU, torch.float32)
    originals = Originals()
    mirrors = {}
    tables = [PageTable(pool, 2, b"")]
    for _ in range(300):
        table = rng.choice(tables)
        if rng.random() < 0.2:
            tables[rng.randrange(len(tables)) :] = [table.fork(), table.fork()]
            table = tables[-1]
        table.cut(rng.choice([table.length, rng.randint(0, table.length)]))
        table.extend([b""] * rng.choice([1, 1, 40]))
        number = originals.number_of_table(table)
        if changes := originals.take_changes():
            apply_changes(changes, mirrors, with_tables=True)
        assert np.array_equal(mirrors[number].slots, table.slots) and len(mirrors) <= len(tables)
        assert originals.number_of_table(table) == number and originals.take_changes() is None


@pytest.mark.parametrize(("theirs", "is_shared"), [((5, (2, 0)), True), ((5, (3, 0)), False), (None, False)])
def test_a_failure_is_shared_only_if_every_rank_had_it_at_the_same_place(tmp_path, monkeypatch, theirs, is_shared):
    if not is_shared:
        monkeypatch.setattr(failure_board, "PATIENCE", 0.05)
    (path := tmp_path / "board").write_bytes(bytes(failure_board.board_bytes(2)))
    own, other = (failure_board.FailureBoard(str(path), rank) for rank in range(2))
    with ThreadPoolExecutor() as threads:
        if theirs:
            threads.submit(other.has_failed_everywhere, *theirs)
        assert own.has_failed_everywhere(5, (2, 0)) == is_shared
