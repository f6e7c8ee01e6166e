"""Defines `ModelSource`, the interface to a model on disk, which native and transformers models implement."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from nemo_mwpo.cache import digest_of, file_digest
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hub.files import ADAPTER_CONFIG, ModelFiles
from nemo_mwpo.models.hub.lazy_tensors import OnDisk
from nemo_mwpo.models.lora import nf4, peft_files
from nemo_mwpo.models.lora.adapter import Adapter, Parameter
from nemo_mwpo.models.lora.weights import AdapterWeights
from nemo_mwpo.models.sizes import ModelSize, SplitLimits
from nemo_mwpo.models.weight import Shape, Weight

# The values of ``model.implementation``, which checkpoints store
NATIVE = "megatron"
TRANSFORMERS = "transformers"

ReadParts = Callable[[Weight], Mapping[str, Tensor]]  # returns a trained weight's parts in float32, by their names


class ModelSource(ModelFiles, ABC):
    """A model on disk, with all that a job needs to choose a layout for it, load it and export it.

    It never changes once it is made. A method whose name begins with ``with_`` or ``as_`` returns a changed copy.
    """

    implementation: ClassVar[str]

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        super().__init__(name, trust_remote_code)
        self.base_name = name  # With an adapter, ``name`` is the adapter's.
        self.adapter: Adapter | None = None  # merged into the weights as they are read
        self.kept_adapter: Adapter | None = None  # kept apart from the weights, to be trained further
        self.quantised: dict[str, Parameter] = {}  # rounded to NF4 as they are read, before any adapter is merged
        self._adapter_tokenizer: ModelFiles | None = None
        self._adapter_digest = ""  # of the adapter's files
        self._base_digest = ""  # of the weights that the adapter was trained on

    # What the model is. None of these needs the weights.

    @property
    @abstractmethod
    def positions(self) -> int:
        """The most tokens that a sequence may have."""

    @property
    @abstractmethod
    def vocabulary(self) -> int:
        """The number of token ids that the model accepts."""

    @property
    @abstractmethod
    def rope_switch(self) -> int | None:
        """The length beyond which a sequence gets LongRoPE's long factors, or None if there is no such length."""

    @property
    @abstractmethod
    def shares_prefixes(self) -> bool:
        """Whether sequences that begin alike can share those tokens in a micro-batch."""

    @property
    @abstractmethod
    def split_limits(self) -> SplitLimits | None:
        """The sizes that bound the parallel sizes, or None if every rank must hold the whole model."""

    @abstractmethod
    def size(self, adapter: Adapter | None) -> ModelSize:
        """Returns the sizes for the planner. Without ``adapter``, LoRA is assumed to cover every matrix."""

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """Returns all parameters, with the names and shapes that they have in a loaded transformers model."""

    # Its identity

    @abstractmethod
    def structure(self) -> object:
        """Returns a value that is equal for two models if they differ only in their weights."""

    @abstractmethod
    def digest(self) -> str:
        """Returns a digest of the weights and of the settings that the output depends on. Checkpoints store it."""

    @abstractmethod
    def score_dependencies(self) -> object:
        """Returns what the model's scores depend on besides `digest`, for the key of the stored scores."""

    @property
    def _changes_digest(self) -> str:
        """The end of `digest`, for what changes the weights as they are read. It is empty if nothing does."""
        return self._adapter_digest + (f"+{nf4.NAME}" if self.quantised else "")

    @cached_property
    def initial_digests(self) -> list[str]:
        """The digests of the weight files when this job first looked at them. The job trains from those weights."""
        return self.file_digests()

    def check_unchanged(self, digests: list[str]) -> None:
        """Raises if the weight files, which now have ``digests``, have changed. A job reads them more than once."""
        vars(self).setdefault("initial_digests", digests)  # so that this rank never hashes all the files itself
        if not all(digests) or digests != self.initial_digests:
            raise UserError(
                f"The weights in {self.base_name} have changed since this job began, and it needs to read them again. "
                "Put the original weights back, and run the same command again: a run's checkpoints are kept."
            )

    # Its weights

    @abstractmethod
    def check_weights(self) -> None:
        """Downloads the weights, and raises if they are seen to be incomplete."""

    @abstractmethod
    def weights(self) -> list[Weight]:
        """Returns the weights that full training changes."""

    @abstractmethod
    def read_all(self, weights: Iterable[Weight], dtype: torch.dtype, rank: int, ranks: int) -> Iterator[Tensor]:
        """Yields one tensor-parallel rank's shard of each weight, as a model of ``dtype`` holds it."""

    @abstractmethod
    def output_head(self) -> OnDisk | None:
        """Returns the stored head, ``[vocabulary, hidden]``, or None if it is unclear which tensor that is."""

    # LoRA

    @abstractmethod
    def adaptable_parameters(self) -> dict[str, Parameter]:
        """Returns `parameters`, in which only those that a new adapter may cover count as linear."""

    @abstractmethod
    def adapter_weights(self, adapter: Adapter) -> AdapterWeights:
        """Returns the weights of ``adapter``, split in the same way as this model's."""

    def with_adapter(self, adapter: Adapter | None) -> Self:
        """Returns a copy into whose weights ``adapter`` is merged as they are read."""
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def with_adapter_kept_apart(self) -> Self:
        """Returns a copy whose adapter is not merged, so that it can be trained further."""
        other = self.with_adapter(None)
        other.kept_adapter = self.adapter
        return other

    def with_peft_adapter(self, files: ModelFiles, config: Json) -> Self:
        """Returns a copy with the adapter in ``files`` merged, and with that adapter's name and tokenizer."""
        path = files.path(peft_files.TENSORS, "Load it in PEFT and call save_pretrained.")
        other = self.with_adapter(peft_files.read_adapter(files.name, config, path, self.parameters()))
        other.name = files.name
        other._adapter_digest = digest_of(file_digest(path), config)
        other._base_digest = _text(files, peft_files.BASE_DIGEST)
        if files.file("tokenizer_config.json"):
            other._adapter_tokenizer = files
        quantisation = _text(files, peft_files.BASE_QUANTISATION)
        if quantisation not in ("", nf4.NAME):
            raise UserError(
                f"The adapter {files.name} has {quantisation!r:.40} in its {peft_files.BASE_QUANTISATION}, and this "
                f"release knows only {nf4.NAME}. Use the release that wrote it."
            )
        return other.with_quantised_base() if quantisation else other

    def check_base(self) -> None:
        """Raises if the adapter records that it was trained on other weights."""
        if self._base_digest and self._base_digest != digest_of(self.initial_digests):
            raise UserError(
                f"The adapter {self.name} was trained on other weights than {self.base_name} has now. If that run went "
                f"on, they are in its earlier/: set base_model_name_or_path in {ADAPTER_CONFIG}. To use it with "
                f"these all the same, remove its {peft_files.BASE_DIGEST}."
            )

    # A 4-bit base

    def with_quantised_base(self) -> Self:
        """Returns a copy whose blocks' matrices are read as their dequantised NF4 values."""
        other = copy.copy(self)
        other.quantised = {x.name: x for x in self._text_parameters() if nf4.can_quantise(x)}
        if not other.quantised:
            raise UserError(
                f"lora.quantize={nf4.NAME} needs matrices whose inputs are a multiple of {nf4.BLOCK}, and the blocks "
                f"of {self.base_name} have none. Set lora.quantize=null."
            )
        return other

    def as_stored(self) -> Self:
        """Returns a copy whose weights are those in its files, with no adapter and no 4-bit base."""
        other = self.with_adapter(None)
        other.quantised = {}
        return other

    @property
    def stays_quantised(self) -> bool:
        """Whether the `quantised` matrices can stay in 4 bits in memory. With an adapter merged in, they cannot."""
        return bool(self.quantised) and self.adapter is None

    def _text_parameters(self) -> Iterable[Parameter]:
        """Returns those of `parameters` that belong to the language model, as far as its config tells."""
        return self.parameters().values()

    # Resuming

    @property
    def overrides_tied_head(self) -> bool:
        """Whether the head is untied although config.json ties it. Earlier releases followed config.json."""
        return False

    def as_resumed(self, saved_digest: object) -> Self:
        """Returns the model as it was read by the run whose checkpoint has ``saved_digest``."""
        return self

    @abstractmethod
    def recorded_parameters(self) -> list[str]:
        """Returns the names of the trained parameters, or none if the config alone determines them."""

    @abstractmethod
    def with_recorded_parameters(self, names: Sequence[str]) -> Self:
        """Returns the model ready for an export, given the `recorded_parameters` that a checkpoint has stored."""

    # Exporting

    @abstractmethod
    def metadata_files(self, chat_template: str | None = None, stop_ids: Iterable[int] = ()) -> dict[str, bytes]:
        """Returns every file of an export but the weights. `as_trained` explains the arguments."""

    @property
    @abstractmethod
    def export_reads_weights(self) -> bool:
        """Whether an export needs the stored weights even after full training."""

    @abstractmethod
    def export_groups(self) -> list[list[Weight]]:
        """Returns `weights` in groups, each of which one rank must export as a whole."""

    @abstractmethod
    def exported(
        self, weights: Sequence[Weight], trained: ReadParts | None, dtype: torch.dtype, with_untrained: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of some `export_groups`, named and shaped as in this model's files.

        Their values come from ``trained`` or, if that is None, from this model with its adapter merged.
        ``with_untrained`` adds the stored tensors that belong to no weight, which one rank must write.
        """

    def _tokenizer_owner(self) -> ModelFiles:
        return self._adapter_tokenizer or self

    def _missing(self, name: str) -> UserError:
        return UserError(f"{self.name} lacks the tensor {name}, which its config.json calls for.")

    def _misshapen(self, name: str, found: Shape, expected: Shape) -> UserError:
        return UserError(f"{self.name} has {name} in the shape {found}, where its config.json has {expected}.")


def _text(files: ModelFiles, name: str) -> str:
    """Returns the text of a small file, which is empty if there is no such file."""
    return (files.file(name) or b"").decode(errors="replace").strip()
