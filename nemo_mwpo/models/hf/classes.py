"""Finds the transformers class that computes a model, and builds its config, running remote code only if trusted."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from nemo_mwpo.backends.out_of_memory import is_out_of_memory
from nemo_mwpo.cache import cached_files
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hub.files import without_keys
from nemo_mwpo.models.hub.remote_code import HOW_TO_TRUST, import_lock

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
}
# Weights are read dequantised, and a key such as attn_implementation could name a kernel on the hub, which is code.
_DROPPED = ("quantization_config", "*_implementation*")
_SWITCHED_OFF = ("output_router_logits", "output_attentions", "output_hidden_states")


class RanOutOfMemory(UserError):
    """Memory ran out within `transformers_errors`. That says nothing about what a model supports."""


def has_model_code(config: Json) -> bool:
    """Returns whether config.json names a language model class in the model's own code."""
    return any(name in (config.get("auto_map") or {}) for name in _AUTO_CLASSES)


@contextmanager
def transformers_errors(name: str, failure: str, advice: str = "") -> Iterator[None]:
    """Silences transformers' logging, and turns any exception in the block into a UserError.

    Its message is the model's ``name``, then ``failure`` (as in "cannot be loaded"), the cause and ``advice``.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"  # Some models would download code. transformers reads this on import.
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        if is_out_of_memory(error):
            raise RanOutOfMemory(f"{name} {failure}: memory ran out ({cause}). {advice}".strip()) from error
        raise UserError(
            f"{name} {failure} in transformers {version('transformers')} ({cause}). {advice}".strip()
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def find_class(
    name: str, config: Json, code: Mapping[str, bytes] | None
) -> tuple["type[PreTrainedModel]", "PretrainedConfig"]:
    """Returns the class that computes a model, and its config object. ``code`` is the model's own, if trusted."""
    found = version("transformers")
    if Version(found).major < 5:
        raise UserError(f"{name} needs transformers 5 to train through that library, and this environment has {found}.")
    if code is not None and has_model_code(config):
        own_class = next(config["auto_map"][auto] for auto in _AUTO_CLASSES if auto in config["auto_map"])
        with transformers_errors(name, "cannot be built"):
            return parse_with_own_class(_for_training(config), own_class, code)
    with transformers_errors(name, "cannot be built"):
        class_name = _built_in_class(name, config)
        parsed = parse_config(_for_training(config))
        model_class = getattr(import_module("transformers"), class_name)
        is_text_only = model_class.config_class is parsed.sub_configs.get("text_config")
        return model_class, parsed.get_text_config() if is_text_only else parsed


def parse_config(config: Json) -> "PretrainedConfig":
    """Returns transformers' config object for a config.json, without running any code of the model's own."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(_guarded_folder(without_keys(config, "auto_map"), {}), trust_remote_code=False)


def parse_with_own_class(
    config: Json, own_class: str, code: Mapping[str, bytes]
) -> tuple["type[PreTrainedModel]", "PretrainedConfig"]:
    """Runs the model's own ``code``, and returns its class ``own_class`` (``module.Class``) and its config object."""
    from transformers import AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = _guarded_folder(config, code)
    with import_lock():
        parsed = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return get_class_from_dynamic_module(own_class, folder), parsed


def _guarded_folder(config: Json, code: Mapping[str, bytes]) -> Path:
    """Returns a folder with only ``code`` and a config.json that cannot make transformers download more code."""
    return cached_files("code", {**code, "config.json": json.dumps(without_keys(config, *_DROPPED)).encode()})


def _for_training(config: Any) -> Any:
    """Returns the config with the extra outputs switched off, at any depth."""
    if not isinstance(config, dict):
        return config
    changed = {key: False if key in _SWITCHED_OFF else _for_training(value) for key, value in config.items()}
    # In evaluation mode, RWKV would halve its weights in place, to suit float16.
    return changed | ({"rescale_every": 0} if config.get("model_type") == "rwkv" else {})


def _built_in_class(name: str, config: Json) -> str:
    """Returns the name of transformers' own causal language model for this config, or raises."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    kind = config.get("model_type")
    stated = (config.get("architectures") or [None])[0]
    tables = [getattr(modeling_auto, table, {}) for table in _AUTO_CLASSES.values()]
    classes = [table[kind] for table in tables if kind in table]
    # A config may also name an older class, or one of remote code that transformers has since adopted.
    is_causal = stated in (None, *classes) or stated.endswith(("ForCausalLM", "LMHeadModel"))
    if classes and is_causal and not config.get("is_encoder_decoder"):
        return stated if stated in classes else classes[0]
    if has_model_code(config):
        raise UserError(f"{name}, of the type {kind!r}, is computed by code of its own. {HOW_TO_TRUST}")
    if kind not in CONFIG_MAPPING:
        raise UserError(
            f"{name} has the model type {kind!r}, which transformers {version('transformers')} does not know. "
            "A later release may."
        )
    raise UserError(f"{name} is a {stated or 'model'} of the type {kind!r}, not a causal language model.")
