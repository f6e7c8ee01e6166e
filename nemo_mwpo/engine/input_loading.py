"""Reads a job's models and data, and checks them against each other before any weights load. It needs no Megatron."""

from collections.abc import Mapping

from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.data.files.sources import fetch_sources
from nemo_mwpo.data.inspection import epoch_shares
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import USES_PLAIN_TEMPLATE, HuggingFaceTokenizer, NoChatTemplate
from nemo_mwpo.data.tokens.checks import check_can_read
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.layout.checks import check_sharding, check_split
from nemo_mwpo.engine.lora.starting_adapter import (
    check_quantised_base,
    describe_quantised_base,
    prepare_for_lora,
    starting_adapter,
)
from nemo_mwpo.engine.weight_files import hash_weights
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import Method, Needs
from nemo_mwpo.models.hub.files import ModelFiles
from nemo_mwpo.models.hub.tokenizer_files import stop_tokens
from nemo_mwpo.models.loading import open_model
from nemo_mwpo.models.source import TRANSFORMERS, ModelSource


def fetch_inputs(settings: Settings, data: DataSettings) -> None:
    """Downloads what `read_inputs` reads: the data, and the models' configs and tokenizers."""
    for name in filter(None, (settings.model.name, settings.reference.name)):
        open_model(str(name), settings.model.implementation, settings.model.trust_remote_code)
    for names in filter(None, (data.train, data.validation)):
        fetch_sources(names)


def read_inputs(settings: Settings, data_settings: DataSettings, method: Method, saved: Mapping[str, str]) -> Inputs:
    """Opens the models, as `open_models` does, and tokenises the data, without downloading any weights."""
    model, reference = open_models(settings, saved)
    models = [model] if reference is model else [model, reference]
    limits = {source.name: source.split_limits for source in models}
    check_sharding(limits, settings.parallel)
    check_split(limits, settings.parallel.split)
    for source in models:
        check_quantised_base(source, settings.train)
        if source.quantised:
            say(describe_quantised_base(source))

    tokenizer, data = read_data(model, data_settings, model.positions, method.needs)
    if tokenizer.chat_template and not data_settings.chat_template:
        say(f"{model.name} {USES_PLAIN_TEMPLATE} The export keeps this template; data.chat_template sets another.")
    for split, pairs in data.items():
        say(f"{split.capitalize()} data: {pairs.require_pairs().account()}.")
        for source in models:
            own_tokenizer = tokenizer if source is model else HuggingFaceTokenizer(source.tokenizer())
            check_can_read(pairs, tokenizer, source.name, own_tokenizer, source.vocabulary)
    if "train" in data and (len(data["train"].entries) > 1 or data_settings.weights):
        shares = epoch_shares(data["train"], data_settings.mix(data["train"]))
        parts = (f"{share['pairs_in_epoch']:,} of {share['source']} ({share['share']:.1%})" for share in shares)
        say(f"An epoch's pairs: {', '.join(parts)}.")

    # A method without a reference in its loss still gets one that the user has named, for its metrics.
    uses_reference = method.needs.reference or reference is not model
    return Inputs(
        method=method,
        model=model,
        reference=reference if uses_reference else None,
        data=data,
        chat_template=tokenizer.chat_template,
        make_adapter=lambda source: starting_adapter(source, settings.lora, settings.train.seed),
    )


def fetch_weights(inputs: Inputs) -> None:
    """Downloads the weights of the model and the reference."""
    for source in inputs.models.values():
        assert source.weight_files  # Reading this property downloads them.


def check_weights(inputs: Inputs, world: World) -> None:
    """Checks and hashes each model's weight files, and checks that a moving reference has the model's shapes."""
    model = inputs.model
    reference = inputs.reference or model
    sources = [model] if reference is model else [model, reference]
    with world.fail_together():
        for source in sources:
            source.check_weights()
    if inputs.method.needs.moving_reference and reference.structure() != model.structure():
        raise UserError(
            f"This method mixes the model's weights into the reference, but {reference.name} is built differently "
            f"from {model.name}. Choose a reference of the same architecture, or none."
        )
    for source in sources:
        hash_weights(source, world)
        source.check_base()


def read_data(
    model: ModelFiles, settings: DataSettings, positions: int, needs: Needs
) -> tuple[HuggingFaceTokenizer, dict[str, PairSet]]:
    """Returns the tokenizer and each split's pairs, for a model whose context has ``positions`` tokens.

    A model without a chat template gets a plain one, but only if the data has conversations.
    """
    tokenizer = HuggingFaceTokenizer(model.tokenizer(), settings.chat_template, stop_tokens(model.tokenizer_files()))
    try:
        return tokenizer, settings.load(tokenizer, positions, needs)
    except UserError as error:
        if not isinstance(error.__cause__, NoChatTemplate) or tokenizer.eos_id is None:
            raise
    tokenizer = tokenizer.with_plain_template()
    return tokenizer, settings.load(tokenizer, positions, needs)


def open_models(settings: Settings, saved: Mapping[str, str]) -> tuple[ModelSource, ModelSource]:
    """Returns the model and its reference, which is the same object unless ``reference.name`` is set.

    ``saved`` has the implementations of the "model" and the "reference" in the checkpoint that a run resumes from.
    """
    model = _open("model", str(settings.model.name), settings, saved)
    needs = settings.make_method().needs
    if settings.reference.name and not (needs.reference or needs.rejected):
        raise UserError(
            f"{settings.method['name']} has no reference in its loss, and no margin to compare with one. "
            "Set reference.name=null."
        )
    reference = _open("reference", settings.reference.name, settings, saved) if settings.reference.name else None
    mixes_with_another = needs.moving_reference is not None and reference is not None
    model = prepare_for_lora(model, settings.lora, mixes_with_another)
    return model, reference or model


def _open(role: str, name: str, settings: Settings, saved: Mapping[str, str]) -> ModelSource:
    implementation, cause = settings.model.implementation, ""
    if implementation == "auto" and saved.get(role) == TRANSFORMERS:
        implementation, cause = TRANSFORMERS, "the run began so"
    elif implementation == "auto" and role not in saved and settings.parallel.asks_for_sharding:
        implementation, cause = TRANSFORMERS, "its weights are to be sharded"
    model, reason = open_model(name, implementation, settings.model.trust_remote_code)
    say(f"{role.capitalize()}: {name}, in the {model.implementation} implementation ({cause or reason})")
    return model
