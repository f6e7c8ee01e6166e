"""Builds NeMo-Aligner's training and validation sets with the package's own readers, templates and checks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo_aligner.data.nlp.builders import build_train_valid_test_dpo_datasets as stock_datasets
from omegaconf import DictConfig
from torch.utils.data import Dataset

from nemo_mwpo.aligner.config.method_keys import read_method
from nemo_mwpo.aligner.config.separate_reference import SeparateReference, separate_reference
from nemo_mwpo.aligner.data.batches import INDEX_KEY
from nemo_mwpo.aligner.data.packed import PackedDataset
from nemo_mwpo.aligner.data.reading import load_pairs
from nemo_mwpo.aligner.data.tokenizer import NeMoTokenizer, load_tokenizer, vocabulary_size
from nemo_mwpo.config.overrides import typed_settings
from nemo_mwpo.console import say
from nemo_mwpo.data.batches.packing import IGNORED, labels_of
from nemo_mwpo.data.settings import SHARED_DATA_KEYS, DataSettings
from nemo_mwpo.data.tokens.checks import Tokens, check_can_read
from nemo_mwpo.data.tokens.pairs import Dropped, PairSet, ids_of
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.nemo.chat_format import ChatFormat
from nemo_mwpo.models.nemo.plain_settings import as_setting, as_written

_FORMAT_SAMPLE_SIZE = 64  # how many pairs are decoded to find a data set's chat format


@runtime_checkable
class BuiltInDataset(Protocol):
    """A data set that this package has read, as opposed to one that a user's script builds."""

    pairs_per_sample: int  # at most; more than 1 for packed data
    keys: np.ndarray  # a hash of each sample's tokens
    digest: str
    dropped: Sequence[Dropped]

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> dict[str, object]: ...

    def place(self, index: int) -> str:
        """Describes where a sample comes from, for an error message."""

    def origin(self, index: int) -> tuple[str, int]:
        """Returns a sample's file and row."""

    def longest(self) -> int:
        """Returns the index of the longest sample."""


class PairDataset(Dataset):
    """Serves tokenised pairs as the samples that NeMo-Aligner's ``dpo_custom_collate`` takes."""

    pairs_per_sample = 1

    def __init__(self, pairs: PairSet, model: DictConfig, pad_id: int, export_settings: Mapping[str, object]) -> None:
        self.pairs = pairs.require_pairs()
        self.pad_id = pad_id
        self.export_settings = export_settings
        self.dropped = pairs.dropped
        self.digest = pairs.digest()
        self.summary = pairs.account()
        self.keys, self.place, self.origin = pairs.keys, pairs.place, pairs.origin
        self.rewards = model.data.get("default_chosen_reward", 1.0), model.data.get("default_rejected_reward", 0.0)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, object]:
        example = self.pairs[index]
        rewards = self.pairs.rewards(np.array(index), self.rewards).tolist()
        # The labels are shifted here, so the prompt's last token has the first label.
        first_label = len(example.prompt) - 1
        width = first_label + max(len(example.chosen), len(example.rejected))
        sample: dict[str, object] = {INDEX_KEY: index}
        responses = {"chosen": example.chosen, "rejected": example.rejected}
        for (side, response), reward in zip(responses.items(), rewards, strict=True):
            length = first_label + len(response)
            tokens, labels = np.full(width, self.pad_id), np.full(width, IGNORED)
            tokens[:length] = np.concatenate([example.prompt, ids_of(response[:-1])])
            labels[first_label:length] = labels_of(response)
            sample |= {
                side: torch.from_numpy(tokens),
                f"{side}_labels": torch.from_numpy(labels),
                f"{side}_length": length,
                f"{side}_reward": reward,
            }
        return sample

    def longest(self) -> int:
        return int(self.pairs.sequence_lengths.argmax())


def build_datasets(
    cfg: DictConfig,
    data_prefix: object,
    data_impl: str,
    splits_string: str | None,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    tokenizer: TokenizerSpec,
    **chunks: object,
) -> tuple[Dataset, Dataset, Dataset | None]:
    """Returns the training set, the validation set, and None for the test set, which the DPO trainer never uses.

    This replaces NeMo-Aligner's builders of plain and packed DPO data sets, and has their signature.
    """
    reference = separate_reference(cfg)
    if data_impl == "chunked_jsonl":
        arguments = (data_prefix, data_impl, splits_string, train_valid_test_num_samples, seq_length, seed, tokenizer)
        return stock_datasets(cfg, *arguments, **chunks)
    shared = {key: cfg.data[key] for key in SHARED_DATA_KEYS if cfg.data.get(key) is not None}
    settings = typed_settings(DataSettings, as_setting(shared), "model.data.")
    datasets: dict[str, PairDataset | PackedDataset]
    if data_impl == "packed_jsonl":
        if shared:
            raise UserError(f"model.data.{next(iter(shared))} cannot change packed data, which is already tokens.")
        splits = ("train", "validation")
        datasets = {split: PackedDataset(_files(data_prefix, split), cfg, tokenizer, seq_length) for split in splits}
    elif data_impl in ("json", "jsonl"):
        validation = None if settings.validation_size else _files(data_prefix, "validation")
        settings = replace(settings, train=_files(data_prefix, "train"), validation=validation)
        settings.chat_template_kwargs = as_written(settings.chat_template_kwargs)
        wrapped = NeMoTokenizer(tokenizer, cfg)
        sets = load_pairs(settings, cfg, wrapped, seq_length, read_method(cfg.dpo).needs)
        export_settings = _export_settings(cfg.data, wrapped, sets["train"])
        datasets = {split: PairDataset(pairs, cfg, tokenizer.eos_id, export_settings) for split, pairs in sets.items()}
        for pairs in sets.values():
            check_can_read(pairs, wrapped, "the model", wrapped, vocabulary_size(cfg, tokenizer))
    else:
        raise UserError(f"model.data.data_impl={data_impl} is not one of jsonl and packed_jsonl.")
    for split, dataset in datasets.items():
        say(f"{split.capitalize()} data: {dataset.summary}.")
        if reference:
            tokens = dataset.pairs if isinstance(dataset, PairDataset) else dataset
            _check_reference_can_read(reference, NeMoTokenizer(tokenizer, cfg), tokens)
    unit = "packs" if data_impl == "packed_jsonl" else "pairs"
    steps, left_out = divmod(len(datasets["train"]), cfg.global_batch_size)
    if not steps:
        raise UserError(
            f"The training data has {left_out} usable {unit}, fewer than one batch. "
            f"Lower model.global_batch_size={cfg.global_batch_size}."
        )
    if left_out:
        say(f"NeMo-Aligner leaves out each epoch's last partial batch: {left_out} {unit}.")
    return datasets["train"], datasets["validation"], None


def _check_reference_can_read(reference: SeparateReference, tokenizer: NeMoTokenizer, data: Tokens) -> None:
    reference_tokenizer = load_tokenizer(reference.settings, reference.path)
    size = vocabulary_size(reference.settings, reference_tokenizer)
    check_can_read(data, tokenizer, reference.name, NeMoTokenizer(reference_tokenizer, reference.settings), size)


def _export_settings(data: DictConfig, tokenizer: NeMoTokenizer, pairs: PairSet) -> dict[str, object]:
    """Returns the settings that the saved model keeps under ``model.data``, for `convert`.

    The chat template is stored as text, since its file may be gone by then.
    """
    export_settings: dict[str, object] = {
        "stop_token_ids": sorted({*(data.get("stop_token_ids") or ()), *pairs.stop_ids})
    }
    if tokenizer.hugging_face and tokenizer.hugging_face.chat_template:
        export_settings["chat_template"] = as_setting(tokenizer.hugging_face.chat_template)
    # NeMo's fine-tuning saves chat_prompt_tokens in every model, and says with this key whether it used them.
    if tokenizer.has_nemo_chat:
        header = ChatFormat.from_tokens(data.chat_prompt_tokens).reply_header
        sample = range(0, len(pairs), max(1, len(pairs) // _FORMAT_SAMPLE_SIZE))
        if any(header in tokenizer.decode(pairs.chosen_sequence(index)) for index in sample):
            export_settings["chat"] = True
    return export_settings


def _files(data_prefix: object, split: str) -> list[str]:
    files = data_prefix.get(split) if isinstance(data_prefix, Mapping) else None
    if not files:
        raise UserError(
            f"model.data.data_prefix names no {split} data. Write 'model.data.data_prefix={{train: [FILE], "
            "validation: [FILE]}', or split the latter off with model.data.validation_size."
        )
    files = [files] if isinstance(files, str) else list(files)
    if not all(isinstance(file, str) for file in files):
        raise UserError(
            f"model.data.data_prefix.{split} holds weights, which are not supported. List the files alone, "
            "or mix them with data.weights in `nemo-mwpo train`."
        )
    return files
