"""What a run asks of the network."""

import pytest
import torch
import torch.distributed as dist

from tests.engine.conftest import Job
from tests.support import jobs, spy, tiny


@pytest.mark.wide
def test_hccl_has_every_collective_that_we_issue(job):
    layout = ["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2", "parallel.context=2"]
    job.run("method=mwpo", "train.precision=bf16", *layout, ranks=8, function=spy.command_line).succeeded()
    spy.assert_hccl_can(spy.calls(job.folder))


@pytest.mark.wide
def test_hypo_and_mwpo_cost_no_more_products_or_collectives_than_dpo(tmp_path, llama):
    costs = []
    for method in ("dpo", "hypo_mwpo"):
        (folder := tmp_path / method).mkdir()
        overrides = [f"method={method}", "parallel.context=2"]
        Job(folder, llama).run(*overrides, validation=tiny.rows(1), ranks=4, function=spy.command_line).succeeded()
        costs.append(spy.calls(folder))
    assert costs[0] == costs[1] and costs[0]["products"]


def differing_in(what):
    """gloo completes all of these without an error."""
    dist.init_process_group("gloo")
    groups, is_first = [dist.new_group(), dist.new_group()], dist.get_rank() == 0
    operation = dist.ReduceOp.MAX if is_first and what == "reduction" else dist.ReduceOp.SUM
    dtype = torch.int32 if is_first and what == "type" else torch.float32
    order = groups[::-1] if is_first and what == "order of groups" else groups
    for work in [dist.all_reduce(torch.ones(4, dtype=dtype), operation, group, async_op=True) for group in order]:
        work.wait()
    dist.destroy_process_group()


@pytest.mark.parametrize("what", ["reduction", "type", "order of groups"])
def test_a_job_fails_its_test_if_the_ranks_collectives_differ(tmp_path, what):
    with pytest.raises(AssertionError, match="collectives differ after 0 that match"):
        jobs.fork(tmp_path, what, ranks=2, function=differing_in).succeeded()
