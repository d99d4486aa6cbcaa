import json

import pytest

from launcher import InputError
from launcher.models.spec import ModelSpec
from tests.models import ROOT, TINY, tensor_shapes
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


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def test_attn_factor_multiplies_the_gain_of_yarn_as_in_vllm(tmp_path):
    assert read(tmp_path, rope_scaling=YARN).rope.gain == pytest.approx(1.1386, abs=1e-4)
    assert read(tmp_path, rope_scaling=YARN | {"attn_factor": 0.8782}).rope.gain == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": YARN | {"ramp": 2}}, "ramp"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}, "mrope_section"),
        ({"rope_scaling": {"factor": 4.0}}, "factor has no meaning"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "attn_factor": 0.9}}, "attn_factor has no meaning"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale_all_dim"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9, "attention_factor": 1.2}}, "both"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"rotary_emb_base": 5000}, "rotary_emb_base"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization": {"bits": 4}}, "quantized"),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_never_ignored(changes, named, tmp_path):
    with pytest.raises(InputError, match=named):
        read(tmp_path, **changes)


def test_keys_with_values_that_change_nothing_are_accepted(tmp_path):
    neutral = {"rope_interleaved": False, "use_mrope": False, "logit_scale": 1.0, "is_causal": True}
    repeated = {"rotary_emb_base": TINY["rope_theta"], "rotary_dim": TINY["head_dim"], "rope_type": "default"}
    assert read(tmp_path, **neutral, **repeated) == read(tmp_path)


def test_a_model_with_dual_chunk_attention_runs_within_its_first_chunk(tmp_path):
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    assert read(tmp_path, max_position_embeddings=1010000, dual_chunk_attention_config=chunks).context_length == 262144


SAVED_BY_TRANSFORMERS = json.loads((ROOT / "tests/backends/ascend/families.json").read_text())


@pytest.mark.parametrize("name", SAVED_BY_TRANSFORMERS)
def test_every_family_has_the_tensors_and_the_rope_of_transformers(name, tmp_path):
    saved = SAVED_BY_TRANSFORMERS[name]
    published = {key: value for key, value in saved["config"].items() if (name, key) != ("deepseek_v3", "head_dim")}
    spec = ModelSpec.parse(published, tmp_path, target=None)
    assert {tensor: list(shape) for tensor, shape in spec.tensor_shapes().items()} == saved["shapes"]
    assert spec.rope.frequencies(spec.rotary_dim) == pytest.approx(saved["turns"], rel=1e-5)


def test_another_device_is_suggested_only_where_it_runs_the_family(tmp_path):
    with pytest.raises(InputError, match="or run on Ascend"):
        ModelSpec.parse(SAVED_BY_TRANSFORMERS["deepseek_v3"]["config"], tmp_path)
    with pytest.raises(InputError) as unknown:
        read(tmp_path, model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "Ascend" not in unknown.value.fix
