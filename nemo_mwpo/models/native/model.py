"""Reads a Hugging Face model as the weights of our Megatron layers, and converts trained weights back."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from nemo_mwpo.cache import digest_of
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.hub.files import STORAGE_KEYS, without_keys
from nemo_mwpo.models.hub.lazy_tensors import OnDisk, Stored
from nemo_mwpo.models.hub.quantised import quantisation
from nemo_mwpo.models.hub.tokenizer_files import as_trained
from nemo_mwpo.models.lora import nf4
from nemo_mwpo.models.lora.adapter import Adapter, Parameter
from nemo_mwpo.models.lora.weights import AdapterWeights
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.multimodal import MULTIMODAL
from nemo_mwpo.models.native.sizes import native_size, split_limits
from nemo_mwpo.models.native.tensor_map import StoredPart, TensorMap, as_oriented, as_stored
from nemo_mwpo.models.native.weights import EMBEDDINGS, HEAD, constants_of, weights_of
from nemo_mwpo.models.sizes import ModelSize, SplitLimits
from nemo_mwpo.models.source import NATIVE, ModelSource, ReadParts
from nemo_mwpo.models.weight import Kind, PartLocation, Shape, Weight

_ROWS_AT_ONCE = 4096
# The layers that LoRA can adapt. PEFT refuses Mamba's out_proj, which its kernels read without calling it.
_LINEAR = re.compile(r"\.layers\..*((?<!mixer\.out)_proj(_with_mqa|_qkvz?|_ba?|_[az])?|_expert_gate)(\.weight)?$")
_UNTIED = {"tie_word_embeddings": False}
_Tensor = TypeVar("_Tensor")


class NativeModel(ModelSource):
    """A model of one of the `FAMILIES`, which our own layers compute. Its weights are read one tensor at a time."""

    implementation = NATIVE

    @cached_property
    def stated(self) -> Architecture:
        """The architecture that config.json states, for the checks before any weights are downloaded.

        Its ``tied`` may be wrong; see `architecture`.
        """
        config = self.config
        try:
            quantisation(config)
            return Architecture.from_config(config)
        except UserError as error:
            raise type(error)(f"{self.name}: {error}") from error

    @cached_property
    def architecture(self) -> Architecture:
        """The architecture that is computed.

        As in transformers 5, a stored head that differs from the embeddings is not tied to them, whatever config.json
        states.
        """
        if self.adapter and any(self.adapter.changes(self.loaded_locations[name].name) for name in (EMBEDDINGS, HEAD)):
            return replace(self.stated, tied=False)  # PEFT changes only the one that it is told to.
        if not self.stated.tied or not self._has_own_head():
            return self.stated
        _report_untied_head(self.name)
        return replace(self.stated, tied=False)

    @property
    def positions(self) -> int:
        return self.stated.positions

    @property
    def vocabulary(self) -> int:
        return self.stated.vocabulary

    @property
    def rope_switch(self) -> int | None:
        return self.stated.rope_switch

    @property
    def shares_prefixes(self) -> bool:
        return True

    @property
    def split_limits(self) -> SplitLimits:
        return split_limits(self.stated)

    def size(self, adapter: Adapter | None) -> ModelSize:
        def is_linear(part: str) -> bool:
            return bool(_LINEAR.search(self.loaded_locations[part].name))

        def adapts(part: str) -> bool:
            return self.loaded_locations[part].name in adapter.targets if adapter else is_linear(part)

        return native_size(self.name, self.stated, is_linear, adapts)

    def metadata_files(self, chat_template: str | None = None, stop_ids: Iterable[int] = ()) -> dict[str, bytes]:
        model = self.architecture
        if model.is_for_transformers_4:
            config = model.to_config(self.config)
        else:
            config = without_keys(self.config, "auto_map", *STORAGE_KEYS)
            if model.tied != self.stated.tied:
                config |= _UNTIED
                config |= {"text_config": config["text_config"] | _UNTIED} if model.multimodal else {}
        files = self.tokenizer_files() | {"config.json": json.dumps(config, indent=2).encode()}
        return as_trained((self._processor_files if model.multimodal else {}) | files, chat_template, stop_ids)

    def check_weights(self) -> None:
        _ = self._tensors
        if self.stated.multimodal:
            _ = self._processor_files  # Read now, since the folder may change before the export.

    @property
    def overrides_tied_head(self) -> bool:
        return self.architecture != self.stated

    def as_resumed(self, saved_digest: object) -> Self:
        """A checkpoint that was trained with the head tied has no head of its own, so the head must stay tied."""
        if not self.overrides_tied_head or saved_digest != self._digest_as(self.stated):
            return self
        say(f"This run began with that head ignored, and goes on so. To train {self.name} as it is, start anew.")
        tied = copy.copy(self)
        tied.architecture = self.stated
        return tied

    def recorded_parameters(self) -> list[str]:
        return []

    def with_recorded_parameters(self, names: Sequence[str]) -> Self:
        return self

    def structure(self) -> Architecture:
        return self.architecture

    def score_dependencies(self) -> object:
        return self.architecture.full_layers

    def digest(self) -> str:
        return self._digest_as(self.architecture)

    def _digest_as(self, architecture: Architecture) -> str:
        self.check_weights()
        return digest_of(self.initial_digests, architecture.identity()) + self._changes_digest

    def weights(self) -> list[Weight]:
        return list(weights_of(self.architecture))

    def read(self, weight: Weight, rank: int = 0, ranks: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns one tensor-parallel rank's shard of a weight, and reads no more unless it is adapted or quantised.

        Such a weight is returned in ``dtype``. That must be its final type, since a later cast would round an adapter's
        change away.
        """
        parts: dict[str, Stored] = {part: self._tensors[part] for part in weight.parts}
        if self.is_quantised(weight):
            parts = {part: nf4.quantise(stored[:]).dequantise(dtype) for part, stored in parts.items()}
        if self.adapter:
            parts = {part: self._merged(self.adapter, part, stored, dtype) for part, stored in parts.items()}
        return weight.shard(parts, rank, ranks)

    def is_quantised(self, weight: Weight) -> bool:
        """Returns whether the weight is among `quantised`. Its parts have the same inputs, so all are or none is."""
        return self.loaded_locations[next(iter(weight.parts))].name in self.quantised

    def read_quantised(self, weight: Weight, rank: int, ranks: int) -> tuple[nf4.Quantised, slice]:
        """Returns the blocks that cover one tensor-parallel rank's shard of a matrix, and the shard's columns in them.

        A row-parallel shard may begin or end within a block, which both neighbours then hold.
        """
        if weight.kind is not Kind.ROW_PARALLEL:
            return nf4.quantise(weight.shard(self._tensors, rank, ranks)), slice(None)
        [(part, (_, inputs))] = weight.parts.items()
        start, end = rank * inputs // ranks, (rank + 1) * inputs // ranks
        first, last = start - start % nf4.BLOCK, end + -end % nf4.BLOCK
        return nf4.quantise(self._tensors[part][:, first:last]), slice(start - first, end - first)

    @cached_property
    def loaded_locations(self) -> dict[str, PartLocation]:
        """Where each weight part lies among the parameters of a loaded transformers model."""
        return TensorMap(replace(self.stated, tied=False)).loaded_locations()

    def parameters(self) -> dict[str, Parameter]:
        parameters = {}
        for location in self.loaded_locations.values():
            is_linear = len(location.shape) > 1 and bool(_LINEAR.search(location.name))
            parameters[location.name] = Parameter(location.name, location.shape, is_linear, location.transposed)
        return parameters

    def adapter_weights(self, adapter: Adapter) -> AdapterWeights:
        return AdapterWeights(adapter, weights_of(self.stated), self.loaded_locations)

    def adaptable_parameters(self) -> dict[str, Parameter]:
        return self.parameters()

    def _merged(self, adapter: Adapter, part: str, stored: Stored, dtype: torch.dtype) -> Stored:
        """Returns one weight part with the adapter merged in."""
        location = self.loaded_locations[part]
        if location.name in adapter.replaced:
            stored = location.view(adapter.replacement(location.name, dtype))
        target = adapter.targets.get(location.name)
        if target is None:
            return stored
        return adapter.merged(target, location.expert, location.output_rows, stored[:], dtype)

    def read_all(self, weights: Iterable[Weight], dtype: torch.dtype, rank: int, ranks: int) -> Iterator[Tensor]:
        return (self.read(weight, rank, ranks, dtype).to(dtype) for weight in weights)

    def constant(self, name: str) -> Tensor:
        """Returns a stored tensor that the model computes with, and that training does not change."""
        return self._find(self._stored, self._stored_name(name))[...]

    def output_head(self) -> OnDisk | None:
        names = self._table_names if self.architecture.tied else self._table_names[::-1]
        return next((self._stored[name] for name in names if name in self._stored), None)

    def untrained_names(self) -> list[str]:
        """Returns the names of the stored tensors that belong to no weight. An export copies them."""
        trained = {*self._table_names, *(location.name for location in self._stored_locations.values())}
        return [name for name in self._stored if name not in trained]

    def untrained(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of `untrained_names`, for an export in ``dtype``."""
        return ((name, self._read_stored(name, dtype)) for name in self.untrained_names())

    @property
    def export_reads_weights(self) -> bool:
        return bool(self.untrained_names())

    def export_groups(self) -> list[list[Weight]]:
        """A group is a layer, since one stored tensor may hold all of a layer's experts."""
        return [list(weights) for _, weights in groupby(self.weights(), lambda weight: weight.layer)]

    def exported(
        self, weights: Sequence[Weight], trained: ReadParts | None, dtype: torch.dtype, with_untrained: bool
    ) -> Iterator[tuple[str, Tensor]]:
        def own_parts(weight: Weight) -> Mapping[str, Tensor]:
            return weight.merge([self.read(weight, dtype=dtype)])

        if with_untrained:
            yield from self.untrained(dtype)
        read_parts = trained or own_parts
        parts = ((name, part.to(dtype)) for weight in weights for name, part in read_parts(weight).items())
        yield from as_stored(parts, self._stored_locations)

    @cached_property
    def _stored_locations(self) -> dict[str, PartLocation]:
        """Where each weight part lies among the stored tensors."""
        locations = TensorMap(self.architecture, self._stored).stored_locations()
        if not (self.stated.multimodal and MULTIMODAL[self.stated.multimodal].may_transpose_experts):
            return locations
        return {part: as_oriented(location, self._stored_shape) for part, location in locations.items()}

    def _stored_name(self, name: str) -> str:
        return TensorMap(self.stated, self._stored).stored_name(name)

    def _stored_shape(self, name: str) -> Shape:
        return tuple(self._find(self._stored, name).get_shape())

    @property
    def _table_names(self) -> tuple[str, str]:
        """The stored names of the embeddings and the head, either of which may be absent."""
        return self._stored_name(EMBEDDINGS), self._stored_name(HEAD)

    @cached_property
    def _tensors(self) -> dict[str, StoredPart]:
        """Maps the name of each weight part to its values on disk, after checking every tensor's shape."""
        tensors = dict(self._stored)
        if self.stated.tied:  # One table may stand for both, under either name, even if an adapter has untied them.
            table = next((tensors[name] for name in self._table_names if name in tensors), None)
            tensors = dict.fromkeys(self._table_names if table else (), table) | tensors
        shapes = {location.name: location.shape for location in self._stored_locations.values()}
        for layer in range(self.stated.layers):
            shapes |= {self._stored_name(name): shape for name, shape in constants_of(self.stated, layer).values()}
        for name, shape in shapes.items():
            found = tuple(self._find(tensors, name).get_shape())
            if found != shape:
                raise self._misshapen(name, found, shape)
        return {part: StoredPart(tensors[location.name], location) for part, location in self._stored_locations.items()}

    def _find(self, tensors: Mapping[str, _Tensor], name: str) -> _Tensor:
        if name not in tensors:
            raise self._missing(name)
        return tensors[name]

    def _has_own_head(self) -> bool:
        """Returns whether both the head and the embeddings are stored, and differ."""
        if not self._stored.keys() >= set(self._table_names):
            return False
        embeddings, head = (self._stored[name] for name in self._table_names)
        if embeddings.get_shape() != head.get_shape():
            return True
        rows = head.get_shape()[0]
        blocks = (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
        return not all(torch.equal(embeddings[block].float(), head[block].float()) for block in blocks)


@cache  # A job opens one model several times.
def _report_untied_head(name: str) -> None:
    say(f"{name} has a head of its own, despite tie_word_embeddings. It stays untied, as in transformers.")
