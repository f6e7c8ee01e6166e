"""Imports Megatron-Core, and patches it to run on this machine's backend."""

import functools
from importlib.metadata import version

from packaging.version import Version

from nemo_mwpo.backends import current_backend
from nemo_mwpo.errors import UserError
from nemo_mwpo.patches.megatron.imports import light_imports
from nemo_mwpo.patches.megatron.optimizer import use_torchs_optimizer
from nemo_mwpo.patches.megatron.warnings import import_quietly
from nemo_mwpo.patches.megatron.weight_gradients import enable_gradient_accumulation_fusion
from nemo_mwpo.startup import gc_frozen
from nemo_mwpo.versions import say_if_older, say_if_untested

TESTED = {
    "megatron-core": ("0.16", "0.19", "0.21"),
    "torch": ("2.11", "2.13", "2.14", "2.16"),
    "transformers": ("5.17", "5.20", "5.27"),
}
OLDEST = {"megatron-core": "0.16", "torch": "2.6", "transformers": "4.46", "datasets": "2.19"}
MODULES = tuple(
    f"megatron.core.{name}"
    for name in ("distributed", "models.gpt.gpt_layer_specs", "models.gpt.gpt_model", "optimizer", "pipeline_parallel")
)


def require_library_versions() -> None:
    """Raises a `UserError` if a library is older than the engine can use."""
    for name, oldest in OLDEST.items():
        found = version(name)
        if Version(found).release < Version(oldest).release:
            raise UserError(
                f"This command needs {name} {oldest} or later, and this environment has {found}. Upgrade it or, where "
                "NeMo-Aligner needs that one, run `pip install .` in a new environment, without the aligner extra."
            )


@functools.cache
@gc_frozen()
def set_up_megatron() -> None:
    """Imports and patches Megatron-Core, once. Call it before importing a module that imports Megatron."""
    say_if_untested(TESTED)
    # Older releases hold the GIL while they write.
    say_if_older("safetensors", "0.8", "each checkpoint stops training and takes a second copy in host memory")
    try:
        with light_imports():
            import_quietly(MODULES)
    except ModuleNotFoundError as error:
        if error.name != "triton":  # It comes with the CUDA builds of torch only.
            raise
        raise UserError(
            f"megatron-core {version('megatron-core')} imports Triton, which is not installed. "
            'Run `pip install "megatron-core==0.16.*"`, which needs none.'
        ) from error
    use_torchs_optimizer()
    enable_gradient_accumulation_fusion(current_backend().add_matmul)
    current_backend().redirect(["megatron"])
