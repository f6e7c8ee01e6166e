"""The compiled paths as far as tracing goes, and their ways back. scripts/try_cuda_kernels.py tries the kernels."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import attention as torch_attention
from torch.utils.checkpoint import checkpoint

from nemo_mwpo.backends import Segments, cuda, cuda_flash
from nemo_mwpo.backends.cuda_flex import BLOCK, mask_tables
from nemo_mwpo.backends.kernels import fusion, self_check
from nemo_mwpo.backends.kernels import grouped_matmul as grouped
from nemo_mwpo.backends.kernels.attention_check import AttentionSpec, attend_in_blocks
from nemo_mwpo.backends.kernels.gathered_attention import attend_by_segment
from tests.support import attention, fusables


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each runs as it was traced."""
    traced = []
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(fusion, "_compiles", True)
    monkeypatch.setattr(fusion, "compile_graph", lambda graph, *unused: traced.append(graph) or graph.forward)
    with torch.compiler.set_stance("default"):
        assert fusion.compiles_on(torch.device("cpu"))
        traced.clear()
        yield traced
    for cached in (fusion._has_compiler, cuda._flex):
        cached.cache_clear()


def test_each_kind_is_one_graph_for_any_number_of_tokens(graphs, capsys):
    for tokens in (64, 5, 2, 33):
        for call in (calls := fusables.calls(tokens, torch.bfloat16)).values():
            fusables.assert_is_plain(*call)
    assert not capsys.readouterr().out
    assert len(graphs) == len(calls)


def doubled(rows):
    return rows * 2


def failing(*arguments):
    raise OSError("no compiler\nand more")


@pytest.mark.parametrize(
    ("compile_graph", "reason"),
    [(failing, "(OSError: no compiler)"), (lambda *_: failing, "OSError"), (lambda *_: lambda *x: [x[-1]], "other")],
    ids=["compiling", "running", "result"],
)
def test_a_later_compilation_that_fails_is_left_and_said_once(monkeypatch, capsys, compile_graph, reason):
    fused, rows = fusion.fusable(doubled), torch.randn(4, 4)
    assert fused(rows).equal(2 * rows) and not capsys.readouterr().out
    monkeypatch.setattr(fusion, "compile_graph", compile_graph)
    assert fused(rows.T).equal(2 * rows.T) and fused(rows.T).equal(2 * rows.T)
    (line,) = capsys.readouterr().out.splitlines()
    assert "The fast path for doubled is off on rank 3" in line and reason in line


def test_the_limit_of_compilations_is_each_kinds_own_and_stops_no_job(graphs, capsys):
    fused, rows = fusion.fusable(doubled), torch.randn(3, 40)
    for width in range(2, 12):
        assert fused(rows[:, :width]).equal(2 * rows[:, :width])
    assert len(graphs) == 10 and not capsys.readouterr().out
    with torch._dynamo.config.patch(recompile_limit=1), torch.autocast("cpu"):
        assert fused(rows[:, :2]).equal(2 * rows[:, :2])
    assert capsys.readouterr().out.count("is off") == 1


def test_a_machine_without_a_compiler_is_told_once(monkeypatch, capsys):
    fusion._has_compiler.cache_clear()
    monkeypatch.setattr(fusion, "compile_graph", failing)
    for call in fusables.calls(5, torch.float32).values():
        fusables.assert_is_plain(*call)
    assert capsys.readouterr().out.count("is off") == 1


def test_running_out_of_memory_turns_no_fast_path_off(monkeypatch, capsys):
    def without_room(*arguments):
        raise torch.OutOfMemoryError("No room")

    with pytest.raises(RuntimeError, match="can't allocate memory"):
        self_check.passes_check("sums", lambda: torch.empty(1 << 60))
    monkeypatch.setattr(fusion, "compile_graph", without_room)  # torch wraps what a compiler raises.
    with pytest.raises(torch.OutOfMemoryError):
        fusion.fusable(doubled)(torch.randn(4, 4))
    assert not capsys.readouterr().out


def test_inputs_that_are_not_finite_are_not_the_compilers_fault(capsys):
    assert fusion.fusable(doubled)(torch.tensor([1, torch.nan, torch.inf]))[0] == 2
    assert not capsys.readouterr().out
    assert not self_check.agree(torch.tensor([1, torch.nan]), torch.ones(2))


def test_a_recomputation_that_ends_early_is_no_failure(capsys):
    compiled, rows = fusion.Compiled("sines", lambda x: x.sin()), torch.randn(4, requires_grad=True)
    output = checkpoint(lambda x: compiled.attempt([x], lambda _: True), rows, use_reentrant=False)
    assert torch.autograd.grad(output.sum(), rows)[0].equal(rows.cos())
    assert compiled.is_on and not capsys.readouterr().out


def at_the_top_left(query, key, value, segments, sinks):
    parts = zip(torch.arange(len(key)).split(segments.key_lengths), segments.query_lengths, strict=True)
    keys = [part[:count] for part, count in parts]
    own = Segments(segments.query_lengths, segments.query_lengths, window=segments.window)
    return attend_in_blocks(query, key[torch.cat(keys)], value[torch.cat(keys)], own, sinks)


@pytest.mark.parametrize("flash", [attend_in_blocks, at_the_top_left, attend_by_segment, failing])
def test_flash_attention_is_taken_only_if_it_is_right(monkeypatch, capsys, flash):
    """`attend_by_segment` knows no window."""
    monkeypatch.setattr(cuda, "_has_flash", lambda *arguments: True)
    monkeypatch.setattr(cuda, "flash_attention", flash)
    monkeypatch.setattr(cuda, "_flash_versions", functools.cache(lambda device: cuda_flash.FlashVersions(8, flash)))
    for _ in range(2):
        attention.assert_is_dense(object.__new__(cuda.CUDA).attend, [(5, 3), (9, 0)])
    assert capsys.readouterr().out.count("flash attention is off on rank 3") == (flash is not attend_in_blocks)


@pytest.mark.parametrize(
    ("capability", "installed", "wrong", "has_dropout", "chosen"),
    [
        (9, ["flash_attn_interface.py", "flash_attn/cute/interface.py"], None, False, "FA3"),
        (9, ["flash_attn_interface.py", "flash_attn/cute/interface.py"], "FA3", False, "FA4"),
        (10, ["flash_attn_interface.py", "flash_attn/cute/interface.py"], None, False, "FA4"),
        (10, ["flash_attn/cute/interface.py"], "FA4", False, None),
        (10, ["flash_attn/__init__.py"], None, False, None),
        (9, ["flash_attn_interface.py"], None, True, None),
        (8, ["flash_attn_interface.py", "flash_attn/cute/interface.py"], None, False, None),
    ],
)
def test_the_newest_flash_attention_that_is_right_is_activated(
    tmp_path, monkeypatch, capsys, capability, installed, wrong, has_dropout, chosen
):
    """torch's own registry switches, between kernels that run on a CPU."""
    for name in installed:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    registry = torch_attention._registry
    monkeypatch.setattr(registry, "_FLASH_ATTENTION_ACTIVE", None)
    for version in ("FA3", "FA4"):
        assert version in registry._FLASH_ATTENTION_IMPLS
        monkeypatch.setitem(registry._FLASH_ATTENTION_IMPLS, version, lambda: SimpleNamespace(remove=lambda: None))

    def kernel(*arguments):
        is_wrong = wrong and torch_attention.current_flash_attention_impl() == wrong
        return (at_the_top_left if is_wrong else attend_in_blocks)(*arguments)

    versions = cuda_flash.FlashVersions(capability, kernel)
    spec = AttentionSpec.of(*torch.ones(3, 1, 1, 8), Segments([1], [1]), None)
    assert versions.choose(spec, has_dropout) and versions.choose(spec, has_dropout)
    assert torch_attention.current_flash_attention_impl() == chosen
    assert capsys.readouterr().out.count(f"flash attention ({wrong}) is off") == bool(wrong)


def test_flex_attention_that_cannot_be_compiled_is_left(monkeypatch, capsys):
    monkeypatch.setattr(cuda, "_has_flash", lambda *arguments: False)
    monkeypatch.setattr(fusion, "compile_graph", failing)
    inputs = *torch.randn(3, 20, 2, 16), Segments([20], [20], cap=2.0), None
    for _ in range(2):
        assert object.__new__(cuda.CUDA).attend(*inputs).equal(attend_in_blocks(*inputs))
    assert capsys.readouterr().out.count("flex_attention is off on rank 3") == 1


def test_a_grouped_matmul_is_taken_only_if_an_expert_without_rows_gets_no_gradient():
    def leaving_gaps(left, right, ends):
        return (result := torch._grouped_mm(left, right, ends)).masked_fill((result == 0) & (result.dim() == 3), 1)

    device = torch.device("cpu")
    assert grouped.matches_loop(torch._grouped_mm, device)
    assert not grouped.matches_loop(leaving_gaps, device)
    assert grouped.matches_loop(grouped.zeroing_empty_groups(leaving_gaps), device)


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(0, 300)), min_size=1, max_size=4),
    st.none() | st.integers(1, 500),
)
def test_the_tables_of_blocks_are_those_of_the_dense_mask(lengths, window):
    segments = Segments([n for n, _ in lengths], [sum(both) for both in lengths], window=window)
    dense = torch.block_diag(*(torch.ones(q, q + k).tril(k).triu(k + 1 - (window or q + k)) for q, k in lengths))
    first, last, *tables = mask_tables(segments)
    columns = np.arange(tables[1].shape[1] * BLOCK)
    sees = (columns >= first[:, None]) & (columns <= last[:, None])
    assert (sees[: len(dense), : dense.size(1)] == dense.numpy()).all() and not sees[:, dense.size(1) :].any()
    blocks = sees.reshape(len(sees) // BLOCK, BLOCK, -1, BLOCK)
    partly, whole = blocks.any((1, 3)) & ~blocks.all((1, 3)), blocks.all((1, 3))
    for counts, places, wanted in zip(tables[::2], tables[1::2], (partly, whole, partly.T, whole.T), strict=True):
        assert [row[:n].tolist() for row, n in zip(places, counts, strict=True)] == [
            np.flatnonzero(row).tolist() for row in wanted
        ]
