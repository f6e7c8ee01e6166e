"""Reads pairs as the NeMo-Aligner trainer does. NeMo is imported only if the model needs one of its tokenizers."""

from dataclasses import replace

from omegaconf import DictConfig, OmegaConf

from nemo_mwpo.aligner.nemo_setup import prepare_nemo_quietly
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.methods import Needs
from nemo_mwpo.models.hub.files import ModelFiles
from nemo_mwpo.models.hub.tokenizer_files import load_tokenizer, stop_tokens
from nemo_mwpo.models.nemo.archive import Archive
from nemo_mwpo.models.nemo.bundle import read_bundle
from nemo_mwpo.models.nemo.plain_settings import as_setting, as_written


def read_as_aligner(path: str, data: DataSettings, needs: Needs) -> tuple[Tokenizer, dict[str, PairSet]]:
    """Returns the tokenizer of the ``.nemo`` at ``path``, and the sets that `nemo-mwpo aligner` would train it on."""
    archive = Archive(path)
    model = OmegaConf.create(archive.settings())
    saved = model.get("data") or {}
    model.data = {**saved, "chat_template": as_setting(data.chat_template) or saved.get("chat_template")}
    tokenizer: Tokenizer
    uses_nemo_formatting = model.data.get("chat_prompt_tokens") or model.data.get("apply_ftfy")
    if model.tokenizer.library == "huggingface" and not uses_nemo_formatting:
        bundled = read_bundle(archive, model.tokenizer)
        inner = load_tokenizer(bundled) if bundled else ModelFiles(model.tokenizer.type).tokenizer()
        tokenizer = HuggingFaceTokenizer(inner, as_written(model.data.chat_template), stop_tokens(bundled or {}))
    else:
        prepare_nemo_quietly()
        from nemo_mwpo.aligner.data import tokenizer as nemo

        tokenizer = nemo.NeMoTokenizer(nemo.load_tokenizer(model, path), model)
    return tokenizer, load_pairs(data, model, tokenizer, model.encoder_seq_length, needs)


def load_pairs(
    settings: DataSettings, model: DictConfig, tokenizer: Tokenizer, seq_length: int, needs: Needs
) -> dict[str, PairSet]:
    """Reads and tokenises the training and validation sets, with NeMo-Aligner's rules for length and EOS."""
    eod = bool(model.data.get("append_eod"))
    nemo_chat = getattr(tokenizer, "has_nemo_chat", False)
    needs = replace(needs, accepts_unpaired=False)  # NeMo-Aligner's batches hold pairs.
    # seq_length bounds the model's inputs, and a response's last token is only ever a label.
    return settings.load(tokenizer, seq_length + 1, needs, (eod, eod and nemo_chat))
