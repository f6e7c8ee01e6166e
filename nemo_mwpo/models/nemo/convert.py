"""Converts a Hugging Face model to ``.nemo``, or back. LoRA adapters are merged into their base on the way back."""

import json
import tarfile
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from safetensors import safe_open
from torch import Tensor

from nemo_mwpo.console import say
from nemo_mwpo.destinations import require_local
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.export import write_model
from nemo_mwpo.models.hub.tokenizer_files import as_trained, portable_metadata_files
from nemo_mwpo.models.native.features import NotNative
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.tensor_map import TensorMap, as_stored
from nemo_mwpo.models.native.weights import weights_of
from nemo_mwpo.models.nemo import bundle, model_settings
from nemo_mwpo.models.nemo.archive import CONFIG, WEIGHTS, Archive, is_nemo
from nemo_mwpo.models.nemo.chat_format import ChatFormat
from nemo_mwpo.models.nemo.exactness import exact_config, exact_settings
from nemo_mwpo.models.nemo.lora_adapters import NemoAdapters
from nemo_mwpo.models.nemo.lora_base import find_base, holds_adapters
from nemo_mwpo.models.nemo.lora_settings import read_lora_settings
from nemo_mwpo.models.nemo.plain_settings import as_written
from nemo_mwpo.models.nemo.sentencepiece_files import tokenizer_files
from nemo_mwpo.models.nemo.sharded_weights import TorchDistReader, write_weights
from nemo_mwpo.models.nemo.tensor_map import check_shape, nemo_locations
from nemo_mwpo.models.nemo.zarr_weights import ZarrReader
from nemo_mwpo.models.weight import Weight
from nemo_mwpo.revisions import split_revision


def convert(source: str, target: Path, base: Path | None = None, float32: bool = False) -> None:
    """Converts ``source`` to ``target``, exactly one of which is a ``.nemo``.

    If ``source`` holds LoRA adapters, ``base`` overrides the base model that they record, and ``float32`` stores the
    merged weights in float32.
    """
    require_local(target, "The target")
    from_nemo = is_nemo(source)
    if from_nemo == (target.suffix == ".nemo"):
        raise UserError(f"Cannot convert {source} to {target}: one of the two, and only one, must end in .nemo.")
    if (base or float32) and not (from_nemo and holds_adapters(Archive(source))):
        raise UserError(f"{source} holds no LoRA adapters to merge. Leave out {'--base' if base else '--float32'}.")
    if target.exists() and not (from_nemo and target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} already exists. Remove it, or name another target.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Working beside the target makes the rename atomic, and uses a disk that has room for a model.
        with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            if from_nemo:
                result = _to_hugging_face(source, Path(scratch), base, float32)
            else:
                result = _to_nemo(source, Path(scratch))
            result.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error}") from error


def check_convertible(model: NativeModel) -> None:
    """Raises unless NeMo computes ``model`` exactly. It needs only config.json."""
    try:
        exact_settings(model.stated, model.name)
    except NotNative as error:
        raise UserError(f"{error} No .nemo can hold it: align it with `nemo-mwpo train`.") from error


def _to_nemo(source: str, scratch: Path) -> Path:
    """Writes a ``.nemo`` file in ``scratch``, and returns its path."""
    model = NativeModel(source)
    check_convertible(model)  # before the weights are downloaded
    architecture = model.architecture
    contents = scratch / "contents"
    contents.mkdir()
    origin = str(model.folder.resolve()) if Path(source).expanduser().is_dir() else split_revision(source)[0]
    model.check_weights()
    tokenizer = bundle.write_bundle(contents, model.metadata_files(), _tensor_names(model), origin)
    (contents / CONFIG).write_text(yaml.safe_dump(exact_settings(architecture, source) | {"tokenizer": tokenizer}))
    write_weights(contents / WEIGHTS, weights_of(architecture), model.read)
    if architecture.context < architecture.positions:
        say(f"NeMo does not apply the sliding window, so this model is exact up to {architecture.context} tokens.")
    with tarfile.open(scratch / "model.nemo", "w") as tar:
        tar.add(contents, arcname=".")
    return scratch / "model.nemo"


def _tensor_names(model: NativeModel) -> list[str]:
    return [name for path in model.weight_files for name in safe_open(path, framework="pt").keys()]  # noqa: SIM118


def _to_hugging_face(source: str, scratch: Path, base: Path | None, float32: bool) -> Path:
    """Writes a Hugging Face model folder in ``scratch``, and returns its path."""
    archive = Archive(source)
    settings = archive.settings()
    lora = read_lora_settings(settings, source) if holds_adapters(archive) else None
    with_weights = find_base(archive, settings, base) if lora else archive
    if not with_weights.has_sharded_weights:
        raise UserError(
            f"{with_weights.path} has no {WEIGHTS}/ in Megatron-Core's torch_dist or zarr format. A model from "
            "before Megatron-Core first needs NeMo's scripts/checkpoint_converters/convert_gpt_nemo_to_mcore.py."
        )
    # All but the weights comes from ``source``, since a job may override its base's settings.
    metadata_files, tokenizer_size = _metadata_files(archive, settings["tokenizer"], scratch)
    original = json.loads(metadata_files.get("config.json", "{}"))
    architecture = model_settings.from_nemo(settings, original.get("model_type"), tokenizer_size)
    metadata_files["config.json"] = json.dumps(exact_config(architecture, original, source)).encode()
    data = as_written(settings.get("data") or {})
    metadata_files = as_trained(
        metadata_files, _template(source, data), _stop_ids(source, data, architecture.vocabulary)
    )
    if data.get("chat_prompt_tokens") and not data.get("chat_template"):
        metadata_files = _with_nemo_chat(source, metadata_files, data)

    weights = list(weights_of(architecture))
    read = _read_weights(with_weights, weights, architecture.family, scratch)
    if lora:
        parts = NemoAdapters(archive, lora, weights, scratch).merged(read, float32)
    else:
        parts = chain.from_iterable(weight_parts.items() for _, weight_parts in read)
    names = set(bundle.tensor_names(archive, settings["tokenizer"]))
    tensors = as_stored(parts, TensorMap(architecture, names).stored_locations())
    folder = scratch / "model"
    folder.mkdir()
    write_model(folder, metadata_files, tensors)
    return folder


def _read_weights(
    archive: Archive, weights: list[Weight], family: str, scratch: Path
) -> Iterator[tuple[Weight, dict[str, Tensor]]]:
    """Yields each weight with its Hugging Face parts, by name. Raises if the stored tensors do not fit them."""
    reader = ZarrReader(archive) if archive.zarr_indexes else TorchDistReader(_weights_folder(archive, scratch))
    locations = nemo_locations(weights, reader.shapes)
    if extra := sorted(reader.shapes.keys() - {location.key for location in locations}):
        raise UserError(f"{archive.path} has the tensor {extra[0]}, for which a {family} model has no place.")
    for location in locations:
        check_shape(location, reader.shapes.get(location.key))
        yield location.weight, location.weight.merge([reader.read(location)])


def _weights_folder(archive: Archive, scratch: Path) -> Path:
    """Returns the folder of the distributed checkpoint, which is unpacked into ``scratch`` if need be."""
    if archive.path.is_dir():
        return archive.path / WEIGHTS
    folder = scratch / WEIGHTS
    folder.mkdir()
    for name in archive.names:
        if Path(name).parent.name == WEIGHTS:
            archive.copy(name, folder)
    return folder


def _with_nemo_chat(source: str, metadata_files: dict[str, bytes], data: Mapping[str, object]) -> dict[str, bytes]:
    """Returns the files with the chat template and stop token that ``data.chat_prompt_tokens`` implies."""
    if data.get("chat") is False:
        say(f"{source} has data.chat=false, so the export takes no chat template from its chat_prompt_tokens.")
        return metadata_files
    chat = ChatFormat.from_tokens(data["chat_prompt_tokens"])
    stop = chat.stop_id(metadata_files)
    if stop is None:
        say(f"No single token ends this model's replies. Generate with the stop string {chat.reply_end!r}.")
    return as_trained(metadata_files, chat.template(), [] if stop is None else [stop])


def _template(source: str, data: Mapping[str, object]) -> str | None:
    """Returns the chat template that the model was trained with, if its settings hold the text.

    A path is not followed, since the model may come from an untrusted source.
    """
    template = data.get("chat_template")
    if not template:
        return None
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    say(
        f"{source} was trained with the chat template {template!r:.200}, but does not hold its text, so the export "
        "lacks it. Put that text under chat_template in the export's tokenizer_config.json, and add the token that "
        "ends its turns to eos_token_id in generation_config.json."
    )
    return None


def _stop_ids(source: str, data: Mapping[str, object], vocabulary: int) -> list[int]:
    ids = data.get("stop_token_ids") or []
    if not (isinstance(ids, list) and all(isinstance(token, int) and 0 <= token < vocabulary for token in ids)):
        raise UserError(f"{source} has data.stop_token_ids={ids!r:.100}, which is not a list of its tokens' ids.")
    return ids


def _metadata_files(archive: Archive, settings: Json, scratch: Path) -> tuple[dict[str, bytes], int]:
    """Returns the files that go beside the weights, and the tokenizer's size. ``settings`` is its section."""
    if bundled := bundle.read_bundle(archive, settings):
        return bundled, json.loads(bundled["config.json"])["vocab_size"]

    if settings["library"] == "sentencepiece":
        file = Path(settings["model"].removeprefix("nemo:")).name
        return tokenizer_files(archive.read(file), as_written(settings))
    if settings["library"] != "huggingface":
        raise UserError(f"{archive.path} has a {settings['library']} tokenizer, which transformers cannot load.")

    from transformers import AutoTokenizer

    folder = scratch / "tokenizer"
    name = settings.get("type")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{archive.path} names the tokenizer {name}, which cannot be loaded here.") from error
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return portable_metadata_files(folder) | {"config.json": json.dumps(ids).encode()}, len(tokenizer)
