"""Reads a Hugging Face model's files, from a folder or the hub."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_mwpo.cache import digest_of, file_digest
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hub.download import Repository
from nemo_mwpo.models.hub.lazy_tensors import Unmapped, read_whole
from nemo_mwpo.models.hub.quantised import Dequantised, dequantised
from nemo_mwpo.models.hub.remote_code import code_files
from nemo_mwpo.models.hub.tokenizer_files import (
    METADATA_FILES,
    PROCESSOR_TEMPLATES,
    PROCESSORS,
    TEMPLATES,
    load_tokenizer,
    portable_metadata_files,
    read_json,
)
from nemo_mwpo.revisions import split_revision

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
STORAGE_KEYS = ("dtype", "torch_dtype", "quantization_config")  # in config.json. An export has its own.
_GENERATION = "generation_config.json"


class ModelFiles:
    """The config, tokenizer and tensors of a model or a PEFT adapter. Weights are downloaded on first use."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name = name
        self.trust_remote_code = trust_remote_code
        self.folder = Path(name).expanduser()
        self._repository: Repository | None = None
        if self.folder.is_dir():
            _refuse_run_folder(name, self.folder)
        else:
            if name.endswith(".nemo"):
                raise UserError(f"{name} is not a Hugging Face model. Run `nemo-mwpo convert` on it first.")
            folder = split_revision(name)[0]
            if folder and Path(folder).expanduser().is_dir():
                raise UserError(f"{name} names a revision, but {folder} is a local folder. Give the folder alone.")
            self._repository = Repository(name)
            self.folder = self._repository.folder
            self._fetch([*METADATA_FILES, *self._repository.listing(TEMPLATES)])

    @property
    def origin(self) -> tuple[str, str | None]:
        """The folder, or the repository and its commit, in the form that transformers and PEFT take."""
        if self._repository:
            return self._repository.id, self.folder.name
        return str(self.folder.resolve()), None

    @cached_property
    def config(self) -> Json:
        """The parsed config.json."""
        if not (self.folder / "config.json").is_file():
            raise UserError(f"{self.name} has no config.json, so it is not a Hugging Face model.")
        return read_json(self.folder / "config.json")

    @property
    def is_adapter(self) -> bool:
        """Whether the files are a PEFT adapter's, and not a whole model's."""
        return self._has(ADAPTER_CONFIG) and not (self._has(INDEX) or self._has("model.safetensors"))

    def path(self, name: str, advice: str) -> Path:
        """Returns the path of a file that must exist. ``advice`` ends the error if it does not."""
        if not self._has(name):
            raise self._lacking(name, advice)
        return self.folder / name

    def file(self, name: str) -> bytes | None:
        """Returns a file's content, or None if the model has no such file."""
        return (self.folder / name).read_bytes() if self._has(name) else None

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """Returns the tokenizer, which all callers share: loading a large vocabulary takes a second."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        return load_tokenizer(self.tokenizer_files(), self.trust_remote_code)

    @cached_property
    def tokenizer_digest(self) -> str:
        """Digests the vocabulary and chat template, which stay the same when a tokenizer is saved again."""
        tokenizer = self.tokenizer()
        return digest_of(tokenizer.get_vocab(), tokenizer.chat_template)

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files as they were first read, so that an export has those of its run."""
        return dict(self._tokenizer_files)

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        owner = self._tokenizer_owner()
        generation = self.file(_GENERATION)
        files = portable_metadata_files(owner.folder, owner.file, self.trust_remote_code)
        return ({_GENERATION: generation} if generation else {}) | files

    @cached_property
    def _processor_files(self) -> dict[str, bytes]:
        """The files of a multimodal model's processor, which an export copies."""
        files = self._existing_files(PROCESSORS)
        if self.trust_remote_code:
            for name in list(files):
                files |= code_files(read_json(self.folder / name), self.file)
        if files:  # A processor does not look for its template in the tokenizer's settings.
            files |= self._existing_files(PROCESSOR_TEMPLATES)
        return files

    def _existing_files(self, names: Iterable[str]) -> dict[str, bytes]:
        contents = {name: self.file(name) for name in names}
        return {name: content for name, content in contents.items() if content is not None}

    def _tokenizer_owner(self) -> "ModelFiles":
        return self

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of the safetensors files, which are downloaded if need be."""
        if self._has("model.safetensors"):
            return [self.folder / "model.safetensors"]
        if not self._has(INDEX):
            raise self._lacking("model.safetensors", "Load it in transformers and call save_pretrained.")
        names = self._shard_names()
        self._fetch(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise self._lacking(name, "Download or save the model again.")
        return [self.folder / name for name in names]

    def file_digests(self, rank: int = 0, ranks: int = 1) -> list[str]:
        """Returns the digest of each weight file in one rank's share, as it is now. It is empty if the file has gone.

        The shares are consecutive. With fewer files than ranks they are spaced evenly, to use many nodes' bandwidth.
        """
        files = self.weight_files
        share = [path for number, path in enumerate(files) if number * ranks // len(files) == rank]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda path: file_digest(path) if path.is_file() else "", share))

    @cached_property
    def _stored(self) -> Json:
        """Maps each tensor's name to the tensor on disk, which is dequantised as it is read."""
        tensors: Json = {}
        for path in self.weight_files:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} cannot be read ({error}). Download or save the model again.") from error
            tensors |= {name: Unmapped(path, name, file.get_slice(name)) for name in file.keys()}  # noqa: SIM118
        return dequantised(tensors, self.config)

    def _read_stored(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns a copy of a stored tensor. Only a quantised one is converted to ``dtype``."""
        stored = self._stored[name]
        tensor = read_whole(stored)
        return tensor.to(dtype, copy=True) if isinstance(stored, Dequantised) else tensor.clone()

    def _fetch(self, files: Iterable[str]) -> None:
        if self._repository:
            self._repository.fetch(files)

    def _has(self, file: str) -> bool:
        self._fetch([file])
        return (self.folder / file).is_file()

    def _shard_names(self) -> list[str]:
        weight_map = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UserError(f"{self.folder / INDEX} has no weight_map. Download or save the model again.")
        names = sorted(set(map(str, weight_map.values())))
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise UserError(f"{self.folder / INDEX} names the file {name}, which is outside the model.")
        return names

    def _lacking(self, file: str, advice: str) -> UserError:
        if self._repository:
            self._repository.check_absent(file)
        return UserError(f"{self.name} has no {file}. {advice}")


def without_keys(config: Any, *patterns: str) -> Any:
    """Returns parsed JSON without the keys that match any of the glob ``patterns``, at any depth."""
    if not isinstance(config, dict):
        return config
    kept = (key for key in config if not any(fnmatchcase(key, pattern) for pattern in patterns))
    return {key: without_keys(config[key], *patterns) for key in kept}


def _refuse_run_folder(name: str, folder: Path) -> None:
    """Raises if ``folder`` is a run's output_dir, which is easily given in place of the model in it."""
    is_run = (folder / "config.yaml").is_file() and any((folder / sub).is_dir() for sub in ("model", "checkpoints"))
    if not is_run or any((folder / file).exists() for file in (*METADATA_FILES, ADAPTER_CONFIG)):
        return
    if (folder / "model").is_dir():
        raise UserError(f"{name} is a run's folder, not a model. Give {Path(name, 'model')}.")
    raise no_model_yet(name)


def no_model_yet(name: str) -> UserError:
    """Returns the error for a run's folder that was given as a model before the run had finished."""
    return UserError(
        f"{name} is a run's folder, and has no model/ yet. Write one of its checkpoints out with `nemo-mwpo export` "
        "or, for a run of `aligner`, with `nemo-mwpo convert`, and give that folder."
    )
