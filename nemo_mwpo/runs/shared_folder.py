"""Lets all ranks write one folder, which then appears atomically."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nemo_mwpo.atomic import partial_for, publish, remove_abandoned, writing
from nemo_mwpo.cluster.world import World


@contextmanager
def shared_folder(target: Path, world: World) -> Iterator[Path]:
    """Yields the same new folder to every rank. It becomes ``target`` once all have left the block.

    Each rank syncs its own files, and the block must raise on all ranks or on none: see `writing_together`.
    """
    with shared_partial(target, world) as partial:
        yield partial
        world.wait()
        with writing_together(target, world):
            if world.rank == 0:
                publish(partial, target)


@contextmanager
def shared_partial(target: Path, world: World) -> Iterator[Path]:
    """Yields the same new hidden folder beside ``target`` to every rank. The first rank deletes it afterwards."""
    with ExitStack() as afterwards:

        def create() -> Path:
            with writing(target):
                remove_abandoned(target)
                partial = afterwards.enter_context(partial_for(target))
                partial.mkdir(parents=True)
            return partial

        yield world.on_rank_zero(create)


@contextmanager
def writing_together(target: Path, world: World) -> Iterator[None]:
    """Turns a failure to write ``target`` on any rank into the same `UserError` on all."""
    with world.fail_together(), writing(target):
        yield
