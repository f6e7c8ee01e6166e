"""Defines the settings of ``train``, ``evaluate`` and ``inspect``, with their defaults, meanings and checks."""

import math
import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch

from nemo_mwpo.backends.rates import DEVICE_MODELS
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.destinations import require_local
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import Method, make_method
from nemo_mwpo.runs.best import DEFAULT_METRIC, DIRECTIONS
from nemo_mwpo.runs.dashboards import MlflowSettings, WandbSettings

# The `Method` objects that a Python caller has passed to this job, by name. Settings hold only what YAML can.
method_objects: dict[str, Method] = {}

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
DEFAULT_SAMPLE_TOKENS = 512
# The default optim.lr, by what is learnt and by which weights learn it. docs/training.md has the reasons.
DEFAULT_RATES = {
    ("preferences", "all"): 5e-7,
    ("preferences", "lora"): 1e-5,
    ("sft", "all"): 1e-5,
    ("sft", "lora"): 1e-4,
}


def require_at_least(least: float, section: str, settings: object, *names: str) -> None:
    """Raises unless each named setting is unset, or finite and at least ``least``."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{section}{name}={value} must be at least {least}.")


def _parse_bytes(key: str, size: str) -> int:
    """Parses a size such as 80GB or 24GiB."""
    if match := re.fullmatch(r"(\d+\.?\d*) ?(?:([MGT])(i?)B?|B?)", size, re.IGNORECASE):
        power = {"": 0, "M": 2, "G": 3, "T": 4}[(match[2] or "").upper()]
        count = float(match[1]) * (1024 if match[3] else 1000) ** power
        if 10**6 <= count < 2**63:
            return int(count)
    raise UserError(f"{key}={size} is not a device's memory. Write it with a unit, as in 80GB or 24GiB.")


def require_one_of(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not one of {', '.join(choices)}.")


@dataclass
class ModelSettings:
    name: Annotated[str | None, "The starting model: a Hugging Face name or folder"] = None
    implementation: Annotated[str, "megatron, transformers, or auto for megatron where the model allows"] = "auto"
    trust_remote_code: Annotated[bool, "Run the Python files that come with the model or the reference"] = False

    def __post_init__(self) -> None:
        require_one_of("model.implementation", self.implementation, "auto", "megatron", "transformers")


@dataclass
class ReferenceSettings:
    name: Annotated[str | None, "The frozen model that the loss compares with. If null, the starting model."] = None


@dataclass
class LoraSettings:
    rank: Annotated[int | None, "Train a LoRA adapter of this rank, and freeze the model. If null, all weights."] = None
    alpha: Annotated[float | None, "The adapter counts alpha / rank times. If null, twice the rank."] = None
    targets: Annotated[list[str] | None, "Its layers, as in [q_proj,v_proj]. If null, the blocks' linear ones."] = None
    quantize: Annotated[str | None, "nf4 keeps the frozen matrices in 4 bits, which changes the model"] = None

    def __post_init__(self) -> None:
        require_at_least(1, "lora.", self, "rank")
        require_at_least(1e-30, "lora.", self, "alpha")
        if self.rank is None and (self.alpha or self.targets):
            raise UserError("lora.alpha and lora.targets describe an adapter. Set lora.rank as well.")
        if (self.rank or 0) > 4096 or self.targets == []:
            raise UserError("lora.rank may be at most 4096, and lora.targets must name a layer or be null.")
        if self.quantize is not None:
            require_one_of("lora.quantize", self.quantize, "nf4")
            if self.rank is None:
                raise UserError("lora.quantize freezes the weights that it quantises. Set lora.rank as well.")


@dataclass
class TrainSettings:
    global_batch_size: Annotated[int, "Pairs in a step, over all devices. An epoch's last may have fewer."] = 128
    micro_batch_tokens: Annotated[int | None, "The most tokens in a forward pass. If null, planned."] = None
    epochs: Annotated[int, "Passes over the training pairs"] = 1
    max_steps: Annotated[int | None, "End after this many steps, if the epochs last longer"] = None
    seed: Annotated[int, "The seed of the pairs' order, and of a new LoRA adapter"] = 0
    precision: Annotated[str, "bf16, with float32 master weights and gradients, or fp32"] = "bf16"
    recompute: Annotated[bool | None, "Activation checkpointing: keep only each layer's input. If null, planned."] = (
        None
    )
    recompute_layers: Annotated[int | None, "Recompute only this many layers of each (virtual) pipeline stage"] = None
    transformer_engine: Annotated[bool, "Use Transformer Engine's linear layers (never run)"] = False
    validation_interval: Annotated[int, "Steps between validations and replies; 0 for only the last"] = 100
    save_interval: Annotated[int, "Steps between checkpoints; 0 for only the one at the end"] = 100
    keep_checkpoints: Annotated[int, "How many of the newest checkpoints stay, beside the best"] = 2
    check_disk: Annotated[bool, "Refuse to start if the checkpoints and the model cannot fit on the disk"] = True
    best_metric: Annotated[str, "The held-out metric that says which checkpoint is best"] = DEFAULT_METRIC
    patience: Annotated[int | None, "End after this many validations in a row without a new best"] = None
    sample_prompts: Annotated[int, "Prompts to reply to, at the start and at each validation"] = 8
    sample_tokens: Annotated[int | None, "The most tokens in such a reply. If null, 512."] = None
    max_time: Annotated[str | None, "Save and stop after this long: seconds, or as in 30m, 4h or 03:50:00"] = None
    restart: Annotated[bool, "Move the folder's run to earlier/run-N and start anew, instead of resuming"] = False

    def __post_init__(self) -> None:
        counts = ("global_batch_size", "micro_batch_tokens", "epochs", "max_steps", "keep_checkpoints")
        require_at_least(1, "train.", self, *counts, "recompute_layers", "patience", "sample_tokens")
        require_at_least(0, "train.", self, "seed", "validation_interval", "save_interval", "sample_prompts")
        require_one_of("train.best_metric", self.best_metric, *DIRECTIONS)
        require_one_of("train.precision", self.precision, "bf16", "fp32")
        if self.seed >= 2**32:
            raise UserError(f"train.seed={self.seed} must be below 2**32.")
        if self.recompute_layers and self.recompute is False:
            raise UserError("train.recompute_layers needs train.recompute=true. Or set train.recompute_layers=null.")
        self.time_limit = math.inf if self.max_time is None else seconds("train.max_time", self.max_time)

    @property
    def itemsize(self) -> int:
        """The bytes in a weight or an activation."""
        return DTYPES[self.precision].itemsize

    @property
    def recomputes(self) -> bool:
        """Whether any layer is recomputed, which ``recompute_layers`` implies."""
        return bool(self.recompute or self.recompute_layers)


@dataclass
class OptimSettings:
    lr: Annotated[float | None, "AdamW's peak learning rate. If null, 5e-7, and higher for LoRA and SFT."] = None
    schedule: Annotated[str, "The learning rate after the warm-up: cosine, linear or constant"] = "cosine"
    warmup_ratio: Annotated[float, "The share of the steps in which the learning rate rises"] = 0.1
    weight_decay: Annotated[float, "AdamW's weight decay. Norms and biases have none."] = 0.0
    clip_grad: Annotated[float | None, "The gradient's largest norm; 0 or null for no clipping"] = 1.0
    betas: Annotated[list[float], "AdamW's two decay rates"] = field(default_factory=lambda: [0.9, 0.999])
    eps: Annotated[float, "AdamW's epsilon"] = 1e-8

    def __post_init__(self) -> None:
        require_at_least(0, "optim.", self, "lr", "warmup_ratio", "weight_decay", "clip_grad")
        require_at_least(1e-30, "optim.", self, "eps")
        require_one_of("optim.schedule", self.schedule, "cosine", "linear", "constant")
        if self.warmup_ratio > 1:
            raise UserError(f"optim.warmup_ratio={self.warmup_ratio} is a share of the steps, so at most 1.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"optim.betas={self.betas} must be two numbers from 0 to below 1.")

    @property
    def peak_rate(self) -> float:
        """Returns ``lr``, whose default the run must have filled in."""
        assert self.lr is not None
        return self.lr

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate of ``step``, counted from 1. No step is wasted on a rate of zero."""
        warmup = math.ceil(round(self.warmup_ratio * steps, 9))
        if step <= warmup:
            return self.peak_rate * step / warmup
        done = (step - 1 - warmup) / (steps - warmup)
        decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.peak_rate * decay[self.schedule]


@dataclass(frozen=True)
class ParallelSizes:
    """The parallel sizes of a job, all decided. ``chunks`` is the number of virtual pipeline stages in a rank."""

    tensor: int = 1
    pipeline: int = 1
    chunks: int = 1
    context: int = 1
    expert: int = 1
    sequence: bool = False
    shards: int = 1  # the data-parallel ranks that share one copy of a transformers model's weights
    expert_tensor: int = 1  # the ranks that share each expert's matrices; it divides `tensor`

    @property
    def sequence_shards(self) -> int:
        """The tensor-parallel ranks that divide the tokens among them, outside the tensor-parallel region."""
        return self.tensor if self.sequence else 1


@dataclass
class ParallelSettings:
    tensor: Annotated[int | None, "Devices that share each matrix. If null, planned."] = None
    pipeline: Annotated[int | None, "Stages that share the layers. If null, planned."] = None
    virtual_pipeline: Annotated[int | None, "Interleaved chunks of layers in each pipeline stage"] = None
    context: Annotated[int | None, "Devices that share each micro-batch's tokens. If null, planned."] = None
    expert: Annotated[int | None, "Devices over which each layer's experts are spread. If null, planned."] = None
    expert_tensor: Annotated[int | None, "Devices that share each expert's matrices. If null, planned."] = None
    sequence: Annotated[bool | None, "Split the norms' activations too. Needs parallel.tensor. If null, planned."] = (
        None
    )
    shard_weights: Annotated[bool | None, "Shard a transformers model's weights with FSDP2. If null, planned."] = None
    shard_group: Annotated[int | None, "Devices that share one copy of those weights. If null, planned."] = None
    timeout: Annotated[str, "How long to wait for a collective, or for a silent process"] = "10m"

    def __post_init__(self) -> None:
        sizes = ("tensor", "pipeline", "virtual_pipeline", "context", "expert", "expert_tensor", "shard_group")
        require_at_least(1, "parallel.", self, *sizes)
        self.timeout_seconds = seconds("parallel.timeout", self.timeout)
        if self.timeout_seconds < 1:
            raise UserError(f"parallel.timeout={self.timeout} must be at least a second.")
        if self.split.chunks > 1 and self.split.pipeline == 1:
            raise UserError("parallel.virtual_pipeline interleaves pipeline stages. Set parallel.pipeline as well.")
        if self.sequence and self.split.tensor == 1:
            raise UserError("parallel.sequence splits over the tensor-parallel ranks. Set parallel.tensor as well.")
        if self.split.tensor % self.split.expert_tensor:
            raise UserError(
                f"parallel.expert_tensor={self.expert_tensor} splits experts within the tensor-parallel ranks. "
                "Set parallel.tensor to a multiple of it."
            )
        if self.shard_group == 1 and self.shard_weights:
            raise UserError("parallel.shard_weights=true needs a parallel.shard_group of at least 2, or null.")
        if self.shard_group and self.shard_weights is False:
            raise UserError(
                "parallel.shard_group says how to shard the weights. Set parallel.shard_weights=true, or "
                "parallel.shard_group=null."
            )

    @property
    def asks_for_sharding(self) -> bool:
        """Whether the weights must be sharded, which a ``shard_group`` implies."""
        return bool(self.shard_weights or self.shard_group)

    @property
    def split(self) -> ParallelSizes:
        """Returns the parallel sizes, with 1 for each that is unset."""
        return ParallelSizes(
            tensor=self.tensor or 1,
            pipeline=self.pipeline or 1,
            chunks=self.virtual_pipeline or 1,
            context=self.context or 1,
            expert=self.expert or 1,
            sequence=bool(self.sequence),
            shards=self.shard_group or 1,
            expert_tensor=self.expert_tensor or 1,
        )


@dataclass
class RateSettings:
    tflops: Annotated[float | None, "A device's peak TFLOP/s in train.precision, for MFU and for planning"] = None
    memory_bandwidth: Annotated[float | None, "Its memory's GB/s"] = None
    link_bandwidth: Annotated[float | None, "Its GB/s to the other devices of its node, one way"] = None
    network_bandwidth: Annotated[float | None, "Its GB/s to other nodes, one way: 50 for a card of 400 Gb/s"] = None

    def __post_init__(self) -> None:
        require_at_least(1e-3, "device_rates.", self, *vars(self))


@dataclass
class Settings:
    """All settings of a job. A field's annotation is its meaning in ``--help`` and in docs/settings.md."""

    method: dict[str, Any] = field(default_factory=dict)  # "name", and its settings; OmegaConf has no `object`
    backend: Annotated[str, "The kind of device: cpu, cuda, ascend, or auto to detect it"] = "auto"
    devices: Annotated[int | None, "Processes per node. If null, the launcher's, all accelerators, or 1."] = None
    device: Annotated[str | None, f"The device to plan for: {', '.join(DEVICE_MODELS)}. If null, detected."] = None
    device_memory: Annotated[str | None, "The memory to plan for in each rank, as in 80GB. If null, detected."] = None
    output_dir: Annotated[str | None, "The run's folder. If null, in outputs/: METHOD, sweep or evaluate."] = None
    cache_dir: Annotated[
        str | None,
        "For tokens, scores and rows passed from Python. Repeating such a run from its config.yaml needs rows/ here. "
        "If null, $NEMO_MWPO_CACHE or ~/.cache/nemo_mwpo.",
    ] = None
    accept_changed_data: Annotated[bool, "Resume a checkpoint that was trained on other tokens"] = False
    model: ModelSettings = field(default_factory=ModelSettings)
    reference: ReferenceSettings = field(default_factory=ReferenceSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    device_rates: RateSettings = field(default_factory=RateSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    mlflow: MlflowSettings = field(default_factory=MlflowSettings)

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "devices")
        self.device = self.device and self.device.lower()
        if self.device is not None and self.device not in DEVICE_MODELS:
            raise UserError(
                f"device={self.device} is not one of {', '.join(DEVICE_MODELS)}. For another, give device_memory and "
                "device_rates. To choose cpu, cuda or ascend, set backend; for a number of devices, set devices."
            )
        require_local(self.output_dir, "output_dir")
        require_local(self.cache_dir, "cache_dir")
        if self.output_dir:  # Path's own would raise for a name such as ~draft.
            self.output_dir = os.path.expanduser(self.output_dir)  # noqa: PTH111
        self.device_bytes = None if self.device_memory is None else _parse_bytes("device_memory", self.device_memory)
        self.make_method()

    def batches(self, pairs: PairSet) -> list[np.ndarray]:
        """Returns the indices of the pairs in each training step."""
        train = self.train
        return self.data.batches(pairs, train.global_batch_size, train.epochs, train.seed)[: train.max_steps]

    def default_rate(self) -> float:
        """Returns the learning rate to use if ``optim.lr`` is unset."""
        learns = "preferences" if self.make_method().needs.rejected else "sft"
        return DEFAULT_RATES[learns, "lora" if self.lora.rank else "all"]

    def make_method(self) -> Method:
        """Returns the method that ``method`` names, with its settings."""
        if self.method["name"] in method_objects:
            return method_objects[self.method["name"]]
        return make_method(self.method["name"], **{key: value for key, value in self.method.items() if key != "name"})


def seconds(key: str, duration: str) -> float:
    """Parses a duration: ``90``, ``30m``, ``4h``, ``[[DAYS:]HOURS:]MINUTES:SECONDS``, or Slurm's ``DAYS-…``."""
    if match := re.fullmatch(r"(\d+\.?\d*)([smhd]?)", duration):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if re.fullmatch(r"((\d+[:-])?\d+:)?\d+:\d+", duration):
        parts = reversed(re.split("[:-]", duration))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
    raise UserError(f"{key}={duration} is not a length of time. Write seconds, or 30m, 4h or 03:50:00.")
