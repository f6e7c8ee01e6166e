"""What the ranks do together with a model's files: they download them once for each node, and share the hashing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from nemo_mwpo.cluster.world import World
from nemo_mwpo.hub_answers import hub_answers
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.revisions import pinned_commits


def download(world: World, fetch: Callable[[], object]) -> None:
    """Runs ``fetch`` on rank 0, and then on the first rank of each other node, with the hub's answers to rank 0.

    A single rank skips this, and downloads each file as it reads it.
    """
    if world.size > 1:
        world.on_rank_zero(fetch)
        hub_answers().update(world.on_rank_zero(hub_answers))
        pinned_commits().update(world.on_rank_zero(pinned_commits))
        with world.fail_together():
            if world.rank > 0 and os.environ.get("LOCAL_RANK", "0") == "0":
                fetch()


@contextmanager
def unchanged_weights(model: ModelSource, world: World) -> Iterator[None]:
    """Raises on every rank if the model's weight files were replaced before the block, or during it.

    A large file is hashed again only if it was touched, so this is usually free.
    """
    hash_weights(model, world)
    yield
    hash_weights(model, world)


def hash_weights(model: ModelSource, world: World) -> None:
    """Hashes the model's files, a share on each rank. The first call records the digests, and later ones check them."""
    with world.fail_together():
        share = model.file_digests(world.rank, world.size)
    digests = list(chain.from_iterable(world.gather(share)))
    with world.fail_together():
        model.check_unchanged(digests)
