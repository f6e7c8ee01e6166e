"""Finds each weight part in a Hugging Face checkpoint, where it may be renamed, fused or stacked by expert."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from nemo_mwpo.models.hub.lazy_tensors import Index, Stored
from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.features import Experts
from nemo_mwpo.models.native.multimodal import MULTIMODAL, TEXT_PREFIX
from nemo_mwpo.models.native.weights import FINAL_NORM, HEAD, weights_of
from nemo_mwpo.models.weight import PartLocation, Shape, Weight

_OF_AN_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<expert>\d+)\.(?P<part>\w+)_proj\.(?P<kind>weight|bias)")
# What "model." may be in a checkpoint of a multimodal model, or in one of a text model that was taken out of it
_PREFIXES = (TEXT_PREFIX, "language_model.model.", "model.")


@dataclass(frozen=True)
class StoredPart:
    """One weight part, which is read from its stored tensor when it is sliced."""

    whole: Stored
    location: PartLocation

    def __getitem__(self, index: Index) -> Tensor:
        return (self.whole if self.location.first is None else self.location.view(self.whole))[index]


class TensorMap:
    """Translates our names of a model's tensors, for a checkpoint that has the tensors ``stored``."""

    def __init__(self, model: Architecture, stored: Collection[str] = ()) -> None:
        self.model = model
        self.family = FAMILIES[model.family]
        self.stored = stored
        self._loaded_prefix = TEXT_PREFIX if model.multimodal else "model."

    def loaded_name(self, name: str) -> str:
        """Returns a tensor's name in a loaded transformers 5 model."""
        return _with_prefix(_replaced(name, self.family.renamed), self._loaded_prefix)

    def stored_name(self, name: str) -> str:
        """Returns a tensor's name in the checkpoint or, if that lacks it, the name that is usual on the hub."""
        return self._stored_location([PartLocation(name, ())]).name

    def loaded_locations(self) -> dict[str, PartLocation]:
        """Returns each part's location in a loaded transformers 5 model, by the part's name."""
        firsts = ((part, choices[-1] if ".experts." in part else choices[0]) for part, choices in self._choices())
        return {part: replace(location, name=self.loaded_name(location.name)) for part, location in firsts}

    def stored_locations(self) -> dict[str, PartLocation]:
        """Returns each part's location in the checkpoint or, if that lacks it, the one that is usual on the hub."""
        return {part: self._stored_location(choices) for part, choices in self._choices()}

    def _stored_location(self, choices: list[PartLocation]) -> PartLocation:
        spelt = [(location, name) for location in choices for name in self._spellings(location.name)]
        location, name = next((entry for entry in spelt if entry[1] in self.stored), spelt[0])
        return location if name == location.name else replace(location, name=name)

    def _spellings(self, name: str) -> list[str]:
        if name == HEAD:
            return [HEAD, f"language_model.{HEAD}"]
        name = _with_prefix(_replaced(name, self.family.renamed), self._stored_prefix)
        if self.model.multimodal and (saved := MULTIMODAL[self.model.multimodal].saved_layers):
            return [name, name.replace(".layers.", saved)]
        return [_replaced(name, self.family.saved_as), name]

    @cached_property
    def _stored_prefix(self) -> str:
        found = (prefix for prefix in _PREFIXES if _with_prefix(FINAL_NORM, prefix) in self.stored)
        return next(found, self._loaded_prefix)

    def _choices(self) -> Iterator[tuple[str, list[PartLocation]]]:
        """Yields each part's name and possible locations, in our spelling. The first is the usual one on the hub."""
        experts = self.model.experts
        for weight in weights_of(self.model):
            fused = _fused_locations(weight, self.family.fused)
            for part, shape in weight.parts.items():
                choices = [PartLocation(part, shape)]
                if part in fused:
                    choices.insert(0, fused[part])
                if experts and (expert := _OF_AN_EXPERT.fullmatch(part)):
                    stacked = _stacked_location(experts, self.model.is_gated, expert, shape)
                    choices = [stacked] if experts.clamp else [*choices, stacked]
                yield part, choices


def _replaced(name: str, spellings: Mapping[str, str]) -> str:
    for old, new in spellings.items():
        name = name.replace(old, new)
    return name


def _with_prefix(name: str, prefix: str) -> str:
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def _stacked_location(experts: Experts, is_gated: bool, expert: re.Match[str], shape: Shape) -> PartLocation:
    """Returns the location of one expert's part in a tensor that stacks all experts, with any gate and up fused."""
    number = int(expert["expert"])
    is_fused = is_gated and expert["part"] != "down"
    half = 1 if is_fused and expert["part"] == "up" else 0  # of the fused matrix
    name = f"{expert['owner']}.{'gate_up' if is_fused else expert['part']}_proj"
    if expert["kind"] == "bias":
        name += "_bias"
    one_expert = (2 * shape[0], *shape[1:]) if is_fused else shape
    if experts.clamp:  # gpt-oss stores the transposes, and interleaves the rows of gate and up.
        rows = slice(half, None, 2) if is_fused else None
        return PartLocation(name, (experts.count, *one_expert[::-1]), number, rows, transposed=len(shape) == 2)
    return PartLocation(name, (experts.count, *one_expert), number, slice(half * shape[0], (half + 1) * shape[0]))


def _fused_locations(weight: Weight, fused: Mapping[str, tuple[str, ...]]) -> dict[str, PartLocation]:
    """Returns the locations of those of the weight's parts that `Family.fused` puts in one tensor."""
    if weight.layer is None:
        return {}
    owner, _, kind = next(iter(weight.parts)).rsplit(".", 2)
    locations = {}
    for module, members in fused.items():
        parts = [f"{owner}.{member}.{kind}" for member in members]
        if not weight.parts.keys() >= set(parts):
            continue
        shape = (sum(weight.parts[part][0] for part in parts), *weight.parts[parts[0]][1:])
        start = 0
        for part in parts:
            end = start + weight.parts[part][0]
            locations[part] = PartLocation(f"{owner}.{module}.{kind}", shape, slice(start, end))
            start = end
    return locations


def as_oriented(location: PartLocation, shape_of: Callable[[str], Shape]) -> PartLocation:
    """Returns ``location``, or its transpose if only that fits. The hub has Qwen3-VL's stacked experts so."""
    transposed = (*location.shape[:1], *location.shape[:0:-1])
    if transposed == location.shape or not isinstance(location.first, int) or shape_of(location.name) != transposed:
        return location
    return replace(location, shape=transposed, transposed=True)


def as_stored(
    parts: Iterable[tuple[str, Tensor]], locations: Mapping[str, PartLocation]
) -> Iterator[tuple[str, Tensor]]:
    """Assembles weight parts into stored tensors, and yields each as soon as all its parts have arrived."""
    begun: dict[str, tuple[Tensor, int]] = {}  # each unfinished tensor, and how many of its elements are filled
    for name, part in parts:
        location = locations[name]
        if location.first is None:
            yield location.name, part
            continue
        if location.name in begun:
            whole, filled = begun.pop(location.name)
        else:
            whole, filled = part.new_empty(location.shape), 0
        location.view(whole).copy_(part)
        if filled + part.numel() == whole.numel():
            yield location.name, whole
        else:
            begun[location.name] = whole, filled + part.numel()
    assert not begun
