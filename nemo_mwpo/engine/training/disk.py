"""Compares the disk that a run needs with what is free, before its first step."""

import shutil
from pathlib import Path

from nemo_mwpo.config.settings import TrainSettings
from nemo_mwpo.console import say
from nemo_mwpo.engine.checkpoint.format import kept_checkpoints
from nemo_mwpo.engine.layout.estimates.storage import Storage, decimal_size
from nemo_mwpo.errors import UserError
from nemo_mwpo.runs.folder import CHECKPOINTS


def check_disk(folder: Path, storage: Storage, train: TrainSettings, done: int, steps: int) -> None:
    """Refuses a run that cannot get from step ``done`` to ``steps`` in ``folder``, and warns of one that may not."""
    if not train.check_disk:
        return
    usage = shutil.disk_usage(folder)
    if not usage.total:  # A mounted object store may report no size.
        return
    # A resumed run's checkpoints are among those that it needs.
    room = usage.free + sum(file.stat().st_size for file in (folder / CHECKPOINTS).glob("*/*"))
    kept = len(kept_checkpoints(folder / CHECKPOINTS))
    least, most = storage.least_on_disk(train, steps, done, kept), storage.most_on_disk(train, steps, kept)
    details = (
        f"and {folder} has room for {decimal_size(room)}. A checkpoint takes {decimal_size(storage.checkpoint)}, and "
        f"the exported model {decimal_size(storage.export)}."
    )
    if least > room:
        raise UserError(
            f"The run needs {decimal_size(least)} of disk, {details} Make room, choose another output_dir, or lower "
            "train.keep_checkpoints. If the free space is misreported, set train.check_disk=false."
        )
    if most > room:
        say(f"The run may need up to {decimal_size(most)} of disk, {details}")
