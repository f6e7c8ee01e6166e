"""A config.json means to us what it means to transformers, whichever keys it leaves out."""

import json
from contextlib import suppress

import pytest
from transformers import AutoConfig

from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.families import FAMILIES
from nemo_mwpo.models.native.features import NotNative
from tests.support import families

SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 32, "max_position_embeddings": 128}


def as_transformers_reads(config):
    return Architecture.from_config(
        json.loads(AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string(False))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_and_spellings(family):
    typed = {"model_type": family, **SIZES, **families.SHAPE, **families.FAMILIES[family]}
    if family == "phi3":
        typed["num_attention_heads"] = 8
    saved = json.loads(AutoConfig.for_model(**json.loads(json.dumps(typed))).to_json_string(False))
    model = Architecture.from_config(saved)
    exported = model.to_config(saved) if model.is_for_transformers_4 else saved
    with suppress(NotNative):  # This is how older releases spelt it.
        assert Architecture.from_config(typed) == model
    assert as_transformers_reads(exported) == Architecture.from_config(exported) == Architecture.from_config(saved)
    wrong, compared = {}, 0
    for whole in (saved, exported, {key: x for key, x in exported.items() if key != "layer_types"}):
        for key in whole.keys() - {"model_type"}:
            config = {name: value for name, value in whole.items() if name != key}
            with suppress(NotNative):  # It then runs in transformers' own code.
                ours = vars(Architecture.from_config(config))
                try:
                    theirs = vars(as_transformers_reads(config))
                except Exception:  # transformers refuses it, with errors of several kinds
                    continue
                compared += 1
                wrong |= {(key, field): (ours[field], theirs[field]) for field in ours if ours[field] != theirs[field]}
    assert not wrong
    assert compared > 40
