"""Reads, loads and exports a Hugging Face model that its own transformers class computes."""

import copy
import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import Self

from nemo_mwpo.cache import digest_of
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hf.checkpoint_layout import CheckpointLayout, Conversion
from nemo_mwpo.models.hf.classes import find_class, has_model_code, transformers_errors
from nemo_mwpo.models.hf.parameters import parameters_of
from nemo_mwpo.models.hf.pretrained import from_pretrained
from nemo_mwpo.models.hf.probe_results import ProbeResults
from nemo_mwpo.models.hf.sizes import estimated_size
from nemo_mwpo.models.hub.files import STORAGE_KEYS, without_keys
from nemo_mwpo.models.hub.lazy_tensors import OnDisk, read_whole
from nemo_mwpo.models.hub.quantised import quantisation
from nemo_mwpo.models.hub.remote_code import code_files
from nemo_mwpo.models.hub.tokenizer_files import as_trained
from nemo_mwpo.models.lora import nf4
from nemo_mwpo.models.lora.adapter import Adapter, Parameter
from nemo_mwpo.models.lora.weights import AdapterWeights
from nemo_mwpo.models.sizes import ModelSize
from nemo_mwpo.models.source import TRANSFORMERS, ModelSource, ReadParts
from nemo_mwpo.models.weight import Kind, Weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAX_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_COSMETIC_KEYS = ("_name_or_path", "transformers_version", "use_cache")


class TransformersModel(ModelSource):
    """A model that its own transformers class computes. It can be trained once it has the probe's `ProbeResults`."""

    implementation = TRANSFORMERS

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        super().__init__(name, trust_remote_code)
        config = self.config
        try:
            quantisation(config)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        self._code = code_files(config, self.file) if trust_remote_code and has_model_code(config) else None
        self._class, self._parsed_config = find_class(name, config, self._code)
        self.text_config = self._parsed_config.get_text_config(decoder=True)
        self._probe_results: ProbeResults | None = None
        self._layouts: dict[torch.dtype, CheckpointLayout] = {}  # a cache, which copies of this object share

    @property
    def probe_results(self) -> ProbeResults:
        """The probe's results, which `with_probe_results` must have supplied."""
        assert self._probe_results, "The model has not been probed."
        return self._probe_results

    def with_probe_results(self, results: ProbeResults) -> Self:
        """Returns a copy that knows the probe's results."""
        other = copy.copy(self)
        other._probe_results = results
        return other

    def recorded_parameters(self) -> list[str]:
        return list(self.probe_results.trained)

    def with_recorded_parameters(self, names: Sequence[str]) -> Self:
        parameters = self.parameters()
        if lost := set(names) - parameters.keys():
            raise UserError(
                f"{self.name} has no {min(lost)} here. Export with the release of transformers that the run had."
            )
        # An export needs no other result.
        return self.with_probe_results(
            ProbeResults("single", None, {name: parameters[name].shape for name in names}, 0)
        )

    @property
    def positions(self) -> int:
        """The config's limit on a sequence's length. Recurrent models, and those with ALiBi, have none."""
        limits = (getattr(self.text_config, name, None) for name in _MAX_LENGTH_KEYS)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), sys.maxsize)

    @property
    def vocabulary(self) -> int:
        return getattr(self.text_config, "vocab_size", None) or sys.maxsize

    @property
    def rope_switch(self) -> None:
        """Always None. The probe notices LongRoPE, and such a model then runs on one sequence at a time."""
        return None

    @property
    def shares_prefixes(self) -> bool:
        return self.probe_results.batching == "packed"

    @property
    def split_limits(self) -> None:
        return None

    def size(self, adapter: Adapter | None) -> ModelSize:
        def adapts(name: str) -> bool:
            return not adapter or name in adapter.targets

        model = self.skeleton()
        linears = {parameter.name for parameter in parameters_of(model) if parameter.is_linear}
        return estimated_size(self.name, model, self.text_config, linears, adapts)

    def score_dependencies(self) -> object:
        return version("transformers")

    def structure(self) -> Json:
        return {"config": without_keys(self.config, *_COSMETIC_KEYS, *STORAGE_KEYS), "code": digest_of(self._code)}

    def digest(self) -> str:
        return digest_of(self.initial_digests, self.structure(), self.implementation) + self._changes_digest

    def check_weights(self) -> None:
        """Checks only that there are tensors. `load` finds out whether any is missing."""
        if not self._stored:
            raise UserError(f"{self.name} has no tensors. Download or save the model again.")
        _ = self._processor_files  # Read now, since the folder may change before the export.

    def skeleton(self) -> "PreTrainedModel":
        """Returns the model on the meta device, with shapes but no weights."""
        with transformers_errors(self.name, "cannot be built"), torch.device("meta"):
            return self._class(copy.deepcopy(self._parsed_config))

    def load(self, dtype: torch.dtype, only: Collection[str] | None = None) -> "PreTrainedModel":
        """Returns the model on the CPU, in evaluation mode, and with any adapter merged.

        With ``only``, just those parameters and the buffers are read, and the others stay on the meta device.
        """
        wanted = set(self._stored)
        if only is not None:
            layout = self._layout(dtype)
            names = {*only, *(name for name, _ in layout.model.named_buffers())} & layout.made()
            wanted = {name for conversion in layout.conversions(names) for name in conversion.sources}
        model = self._from_pretrained(dtype, wanted)
        loaded = {name: parameter.detach() for name, parameter in model.named_parameters() if not parameter.is_meta}
        for name, parameter in loaded.items():
            if name in self.quantised:
                parameter.copy_(next(self.read_parameters([name], dtype)))
            elif self.adapter:
                self.adapter.merge_into(name, parameter)
        return model

    def read_parameters(self, names: Iterable[str], dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields the named parameters as `load` would give them, with only one conversion's in memory at a time."""
        layout = self._layout(dtype)
        converted: dict[str, Tensor] = {}
        for name in names:
            if name not in converted:
                converted = self._read(layout, layout.conversions([name])[0])
            yield converted.pop(name)

    def read_quantised(self, name: str) -> nf4.Quantised:
        """Returns one of `quantised` in 4 bits, with its inputs last."""
        layout = self._layout(torch.float32)
        with transformers_errors(self.name, "cannot be loaded"):
            stored = layout.read(layout.conversions([name])[0], as_stored=True)[name]
        return nf4.quantise(self.quantised[name].oriented(stored))

    def _read(self, layout: CheckpointLayout, conversion: Conversion) -> dict[str, Tensor]:
        """Returns the tensors that a conversion makes, dequantised if they are `quantised`, with any adapter merged."""
        with transformers_errors(self.name, "cannot be loaded"):
            tensors = layout.read(conversion)
        for name, tensor in tensors.items():
            if name in self.quantised:
                values = self.read_quantised(name).dequantise(tensor.dtype)
                self.quantised[name].oriented(tensor).copy_(values)
            if self.adapter:
                self.adapter.merge_into(name, tensor)
        return tensors

    def _layout(self, dtype: torch.dtype) -> CheckpointLayout:
        if dtype not in self._layouts:
            model = self._from_pretrained(dtype, ())
            with transformers_errors(self.name, "cannot be loaded"):
                self._layouts[dtype] = CheckpointLayout(model, self._stored)
        return self._layouts[dtype]

    def _from_pretrained(self, dtype: torch.dtype, wanted: Collection[str]) -> "PreTrainedModel":
        with transformers_errors(self.name, "cannot be loaded"):
            model, report = from_pretrained(self._class, self._parsed_config, self._stored, wanted, dtype)
        if report["mismatched_keys"]:
            name, found, expected = min(report["mismatched_keys"])
            raise self._misshapen(name, tuple(found), tuple(expected))
        if report["missing_keys"]:
            raise self._missing(min(report["missing_keys"]))
        return model

    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in parameters_of(self.skeleton())}

    def _text_parameters(self) -> Iterable[Parameter]:
        model = self.skeleton()
        is_multimodal = self.text_config is not self._parsed_config
        of_text = set((model.get_decoder() if is_multimodal else model).parameters())
        return [parameter for parameter in parameters_of(model) if model.get_parameter(parameter.name) in of_text]

    def adaptable_parameters(self) -> dict[str, Parameter]:
        """A parameter that gets no gradient from text, such as one in a vision tower, gets no adapter."""
        return {
            name: replace(parameter, is_linear=parameter.is_linear and name in self.probe_results.trained)
            for name, parameter in self.parameters().items()
        }

    def output_head(self) -> OnDisk | None:
        model = self.skeleton()
        head = getattr(model.get_output_embeddings(), "weight", None)
        if head is None:
            return None
        # Loading may change a name's prefix. A tied head may be stored under the embeddings' name alone.
        names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is head]
        for ending in (name.split(".")[-2:] for name in reversed(names)):
            for name, stored in self._stored.items():
                if name.split(".")[-2:] == ending and stored.get_shape() == list(head.shape):
                    return stored
        return None

    def adapter_weights(self, adapter: Adapter) -> AdapterWeights:
        return AdapterWeights(adapter, self.weights(), None)

    def weights(self) -> list[Weight]:
        return [Weight(name, None, Kind.WHOLE, {name: shape}) for name, shape in self.probe_results.trained.items()]

    def read_all(self, weights: Iterable[Weight], dtype: torch.dtype, rank: int, ranks: int) -> Iterator[Tensor]:
        return self.read_parameters((weight.name for weight in weights), dtype)

    def check_stored_values(self, trained: Collection[str], loaded: Mapping[str, Tensor]) -> bool:
        """Raises unless an export would give the stored tensors back, a few of them at a time.

        ``loaded`` has some parameters from `load` in float32, and `read_parameters` must give the same. Returns whether
        the other ``trained`` parameters are all finite.
        """
        layout = self._layout(torch.float32)
        is_finite = True
        with transformers_errors(self.name, "could not be written back in its own layout after training"):
            for conversion in layout.conversions(trained):
                values = layout.read(conversion)
                for name, value in values.items():
                    if name not in loaded:
                        is_finite &= bool(value.isfinite().all())
                    elif not _same(loaded[name].cpu(), value):
                        raise LookupError(f"{name} is changed after it is loaded")
                for name, tensor in layout.stored_form(conversion, values).items():
                    if not _same(tensor, read_whole(self._stored[name]).to(tensor.dtype)):
                        raise LookupError(f"{name} comes out changed")
        return is_finite

    @property
    def export_reads_weights(self) -> bool:
        return True

    def export_groups(self) -> list[list[Weight]]:
        """A group is a parameter, with any others that are made of the same stored tensors."""
        layout = self._layout(torch.float32)
        groups: dict[Conversion, list[Weight]] = {}
        for weight in self.weights():
            groups.setdefault(layout.conversions([weight.name])[0], []).append(weight)
        return list(groups.values())

    def exported(
        self, weights: Sequence[Weight], trained: ReadParts | None, dtype: torch.dtype, with_untrained: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Parameters that transformers keeps in float32 stay in float32.

        Buffers, unused tensors and parameters that text does not reach are copied unchanged.
        """
        layout = self._layout(dtype)
        by_name = {weight.name: weight for weight in weights}
        conversions = layout.conversions(by_name)
        if with_untrained:
            of_weights = set(layout.conversions(self.probe_results.trained))
            adapted = [*self.adapter.targets, *self.adapter.replaced] if self.adapter else []
            changed = layout.conversions([*adapted, *self.quantised])
            conversions += [conversion for conversion in changed if conversion not in of_weights]
            converted = {name for conversion in (*of_weights, *changed) for name in conversion.sources}
            yield from ((name, self._read_stored(name, dtype)) for name in self._stored if name not in converted)
        for conversion in conversions:
            names = layout.made_by(conversion)
            values = {} if trained and by_name.keys() >= set(names) else self._read(layout, conversion)
            if trained:
                for name in by_name.keys() & names:
                    values[name] = trained(by_name[name])[name].to(layout.dtype(name))
            for name, tensor in layout.stored_form(conversion, values).items():
                yield name, tensor.clone(memory_format=torch.contiguous_format)

    def metadata_files(self, chat_template: str | None = None, stop_ids: Iterable[int] = ()) -> dict[str, bytes]:
        config = without_keys(self.config, *STORAGE_KEYS)
        if self._code is None:
            config = without_keys(config, "auto_map")
        files = self._processor_files | self.tokenizer_files() | (self._code or {})
        return as_trained(files | {"config.json": json.dumps(config, indent=2).encode()}, chat_template, stop_ids)


def _same(first: Tensor, second: Tensor) -> bool:
    """Works as ``torch.equal``, but NaN equals NaN."""
    return torch.equal(first, second) or (
        first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    )
