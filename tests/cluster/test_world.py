from pathlib import Path

import torch.distributed as dist

from nemo_mwpo.cluster.world import World
from tests.support import jobs


def gloo_threads():
    return sum("gloo_runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def leave_a_world_and_use_it_again():
    dist.init_process_group("gloo")
    jobs.wait_for(lambda: gloo_threads() == 2, 20)
    with World(60) as world:
        jobs.wait_for(lambda: gloo_threads() == 4, 20)
    jobs.wait_for(lambda: gloo_threads() == 2, 20)
    assert world.gather(world.rank) == [0, 1]


def test_no_thread_of_the_last_collective_outlives_the_world(tmp_path):
    """Such a thread can abort a job that has succeeded, as Python exits."""
    jobs.fork(tmp_path, ranks=2, function=leave_a_world_and_use_it_again).succeeded()
