"""Opens a model by name, and chooses whether the native layers or its own transformers class compute it."""

from pathlib import Path
from typing import cast

from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hf.classes import has_model_code
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.hub.files import ADAPTER_CONFIG
from nemo_mwpo.models.hub.tokenizer_files import read_json
from nemo_mwpo.models.lora import peft_files
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.features import NotNative
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.multimodal import MULTIMODAL
from nemo_mwpo.models.source import TRANSFORMERS, ModelSource
from nemo_mwpo.revisions import at_revision


def open_model(name: str, implementation: str, trust_remote_code: bool) -> tuple[ModelSource, str]:
    """Returns the model and the reason for its implementation, without downloading its weights.

    ``auto`` decides for each model by itself, so a policy and its reference may have different implementations. For a
    PEFT adapter, it returns the base model, at the revision in adapter_config.json, with the adapter merged.
    """
    files = NativeModel(name, trust_remote_code)
    if not files.is_adapter:
        return _choose(files, implementation)
    config = read_json(files.folder / ADAPTER_CONFIG)
    peft_files.check_config(name, config)
    try:
        base = _base_of(config)
        model, reason = _choose(NativeModel(base, trust_remote_code), implementation)
    except UserError as error:
        raise UserError(f"The adapter {name} is for the model that its {ADAPTER_CONFIG} names: {error}") from error
    try:
        adapted = model.with_peft_adapter(files, config)
    except UserError:
        if implementation != "auto" or not (isinstance(model, NativeModel) and model.stated.multimodal):
            raise
        adapted = TransformersModel(base, trust_remote_code).with_peft_adapter(files, config)
        reason = "it changes more than the text model"
    return adapted, f"an adapter of {base}; {reason}"


def open_transformers_model(name: str, trust_remote_code: bool) -> TransformersModel:
    """Opens a model, or an adapter's base model with the adapter merged, for transformers to compute."""
    return cast(TransformersModel, open_model(name, TRANSFORMERS, trust_remote_code)[0])


def _base_of(adapter_config: Json) -> str:
    """Returns the name of an adapter's base model, with the revision that the adapter asks for."""
    name = adapter_config["base_model_name_or_path"]
    revision = adapter_config.get("revision")
    if revision in (None, "", "main") or Path(name).expanduser().is_dir():
        return name
    return at_revision(name, revision)


def _choose(model: NativeModel, implementation: str) -> tuple[ModelSource, str]:
    """Returns ``model`` or its transformers sibling, and the reason for the choice."""
    name = model.name
    is_auto = implementation == "auto"
    if implementation == TRANSFORMERS:
        reason = "model.implementation asks for it"
    elif is_auto and model.trust_remote_code and has_model_code(model.config):
        reason = "it has code of its own, which model.trust_remote_code allows"
    else:
        try:
            return model, f"{model.stated.family} is a native family"
        except UserError as error:
            if not isinstance(error, NotNative) and not has_model_code(model.config):
                raise
            if not is_auto:
                raise UserError(f"{error} Set model.implementation=auto, to train it through transformers.") from error
            reason = _why_not_native(model, error)
    return TransformersModel(name, model.trust_remote_code), reason


def _why_not_native(model: NativeModel, error: UserError) -> str:
    model_type = model.config.get("model_type")
    if model_type in FAMILIES or model_type in MULTIMODAL:
        reason = str(error).removeprefix(f"{model.name}: ").rstrip(".")
    else:
        reason = f"{model_type} is not a native family"
    return reason[0].lower() + reason[1:]
