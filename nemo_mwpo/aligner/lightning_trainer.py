"""Builds the Lightning trainer, after adapting the job's config to this machine and checking it."""

from collections.abc import Collection

from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Trainer
from nemo_aligner.utils.train_script_utils import resolve_and_create_trainer as stock_create_trainer
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from nemo_mwpo.aligner.config import method_keys
from nemo_mwpo.aligner.config.ranks import start_ranks
from nemo_mwpo.aligner.config.services import mlflow_settings
from nemo_mwpo.aligner.job_checks import check_job
from nemo_mwpo.aligner.resume.recorded import follow_recorded
from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import on_rank_zero_before_init
from nemo_mwpo.config.overrides import key_of
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.patches.nemo import without_apex

_ASYNC_SAVE = "exp_manager.checkpoint_callback_params.async_save"
_PRECISIONS = {"32": "32", "32-true": "32", "bf16": "bf16", "bf16-mixed": "bf16"}
_DISTRIBUTED_OPTIMIZERS = ("distributed_fused_adam", "mcore_distributed_optim")
_DISTRIBUTED_KEYS = (
    "bucket_cap_mb",
    "contiguous_grad_buffer",
    "contiguous_param_buffer",
    "grad_sync_dtype",
    "overlap_grad_sync",
    "overlap_param_sync",
)


def create_trainer(cfg: DictConfig, pop_trainer_key: str, typed: Collection[str] | None = None) -> Trainer:
    """Starts the ranks, checks the config, and returns Lightning's trainer with it as ``preference_config``.

    This replaces NeMo-Aligner's ``resolve_and_create_trainer``. ``typed`` holds the keys that were given on the
    command line; by default they come from Hydra.
    """
    if pop_trainer_key != "dpo":
        return stock_create_trainer(cfg, pop_trainer_key)
    if typed is None:
        arguments = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
        typed = {key_of(argument) for argument in arguments}
    if "method" in typed:
        raise UserError("Only `nemo-mwpo aligner` reads method=. Here, set model.dpo.preference_loss.")
    try:
        OmegaConf.resolve(cfg)
    except OmegaConfBaseException as error:
        raise UserError(f"The settings cannot be read: {error}") from error
    method = method_keys.describe(cfg.model.dpo, typed)
    with open_dict(cfg):
        ranks = start_ranks(cfg.trainer)
        _adapt_to_machine(cfg)
        follow_recorded(cfg)
        if OmegaConf.select(cfg, _ASYNC_SAVE):
            say(f"{_ASYNC_SAVE} is turned off: NeMo-Aligner would never finish those checkpoints.")
            OmegaConf.update(cfg, _ASYNC_SAVE, False)
    check_job(cfg, ranks)
    if (mlflow := mlflow_settings(cfg)).experiment:
        on_rank_zero_before_init(mlflow.check_server)
    unit = "ranks" if ranks > 1 else "rank"
    say(f"Backend: {current_backend().name}, {ranks} {unit}, precision {cfg.trainer.precision}")
    say(method)
    trainer = stock_create_trainer(cfg, pop_trainer_key)
    trainer.preference_config = cfg
    return trainer


def _adapt_to_machine(cfg: DictConfig) -> None:
    """Sets the accelerator, precision and optimizer keys to what the backend and the installed libraries support."""
    backend, model = current_backend(), cfg.model
    if cfg.trainer.get("accelerator") == "cpu" and backend.name != "cpu":
        raise UserError(f"trainer.accelerator is cpu, but the backend is {backend.name}. Choose the cpu backend.")
    cfg.trainer.accelerator = backend.lightning_accelerator

    precision = _PRECISIONS.get(str(cfg.trainer.precision))
    if precision is None:  # float16 would need its loss scale undone, which NeMo-Aligner's trainer never does.
        raise UserError(f"trainer.precision={cfg.trainer.precision} is not supported. Use bf16 or 32.")
    if _PRECISIONS.get(str(model.get("precision") or precision)) != precision:
        raise UserError(
            f"model.precision={model.precision} differs from trainer.precision={cfg.trainer.precision}. "
            "Set trainer.precision alone."
        )
    model.precision = cfg.trainer.precision
    # O2 means half-precision weights with float32 master weights. Without it, half precision means autocast.
    if precision == "32" or not backend.has_autocast:
        model.megatron_amp_O2 = precision != "32"

    without_apex.adapt_settings(model)
    if model.optim.name not in _DISTRIBUTED_OPTIMIZERS:
        for key in _DISTRIBUTED_KEYS:
            model.optim.pop(key, None)
        # NeMo would start an all-reduce after every micro-batch, while the next one adds to the same buffer.
        model.async_grad_allreduce = False
    model.calculate_per_token_loss = False
