import pytest

from nemo_mwpo.cluster import launch
from tests.support import jobs


@pytest.mark.parametrize(
    ("devices", "visible", "started", "expected"),
    [(None, 8, None, (8, 1)), (2, 8, None, (2, 1)), (None, None, None, (1, 1)), (None, 8, (4, 2), (4, 2))],
)
def test_the_default_is_the_launchers_or_every_accelerator(monkeypatch, devices, visible, started, expected):
    asked = []
    monkeypatch.setattr(launch, "started_ranks", lambda: started)
    monkeypatch.setattr(launch, "become_a_rank", lambda *ranks: asked.append(ranks[:2]))
    launch.start_local_ranks(devices, visible)
    assert asked == [expected]


RANK = """
import os, subprocess, sys
import torch.distributed as dist
from nemo_mwpo.cluster.launch import environment_for_job

address, rank = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}", int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
for number in range(2):
    subprocess.run([sys.executable, "-c", sys.argv[1]], env=environment_for_job(number), check=True, timeout=100)
dist.barrier()
dist.destroy_process_group()
"""
JOB = """
from nemo_mwpo.backends import use_backend
from nemo_mwpo.cluster.world import World
with World.start(use_backend("cpu"), 60) as world:
    print(f"Met {world.gather(world.rank)}")
"""


def test_ranks_run_one_job_after_another_beside_a_process_group_of_their_own(tmp_path):
    outcome = jobs.spawn(tmp_path, "-c", RANK, JOB, environments=jobs.srun(2)).succeeded()
    assert outcome.output.count("Met [0, 1]") == 4
