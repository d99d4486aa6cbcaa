import json

import pytest

from launcher import InputError
from launcher.models.spec import ModelSpec
from tests.models import TINY, tensor_shapes
from tests.references.record_decoder import MODELS


def read(folder, **changes):
    (folder / "config.json").write_text(json.dumps({k: v for k, v in (TINY | changes).items() if v is not None}))
    return ModelSpec.read(folder)


@pytest.mark.parametrize("name", MODELS)
def test_tensor_shapes(name, tmp_path):
    assert read(tmp_path, **MODELS[name]).tensor_shapes() == tensor_shapes(TINY | MODELS[name])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "needs a factor"),
        ({"rope_scaling": "yarn"}, "rope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "llama", "architectures": None, "head_dim": None, "hidden_size": 100}, "head_dim comes to 25"),
    ],
)
def test_what_the_decoder_lacks_is_named(changes, named, tmp_path):
    with pytest.raises(InputError, match=rf"(?s)config\.json.*{named}"):
        read(tmp_path, **changes)


def test_yarn_added_by_hand_to_a_version_5_config_stretches_the_context(tmp_path):
    saved = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": None}
    spec = read(tmp_path, **saved, rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 256})
    assert (spec.rope.rope_type, spec.rope.rope_theta, spec.context_length) == ("yarn", 1e6, 1024)


def test_a_mistral_with_layer_types_slides_only_where_they_say(tmp_path):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 8}
    assert read(tmp_path, **mistral).windows == (8, 8)
    assert read(tmp_path, **mistral, layer_types=["full_attention", "sliding_attention"]).windows == (None, 8)
