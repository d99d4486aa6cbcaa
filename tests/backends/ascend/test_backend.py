"""The Ascend backend against the real MindFormers: its config, context, model, weight loading and `generate` loop."""

import json
from pathlib import Path

import numpy as np
import pytest

from launcher import LLM, load_config
from launcher.backends import load_backend
from launcher.checkpoint.weights import Weights
from launcher.vocab.library import import_mindformers
from tests.backends.ascend.cardless import PagedDecoder, needs_mindformers, without_a_card
from tests.backends.ascend.checkpoints import SAVED, all_values, write_family
from tests.models import write_model, write_tokenizer

pytestmark = needs_mindformers

EOS, TOKENS = 2, 300
# Pad equals eos in this tokenizer. Two prompts end with it, and others with the ids that could pad instead.
PROMPTS = ["Hello", "the user asks and the assistant answers, as the system says", [40, 41, EOS], [EOS], [9, 0], [7, 1]]
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3, "logprobs": True}
TRANSFORMERS_5 = {
    "rope_theta": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "torch_dtype": None,
    "dtype": "bfloat16",
    "layer_types": ["full_attention"] * 2,
}


def ask(llm):
    """The same work for either device."""
    greedy = llm.generate(PROMPTS, max_new_tokens=8)
    answers = {
        "greedy": greedy,
        "sampled": llm.generate(PROMPTS[:2], max_new_tokens=5, presence_penalty=0.5, num_return_sequences=2, **SAMPLED),
        "stop ids": llm.generate(PROMPTS[:3], max_new_tokens=8, eos_token_id=[row.token_ids[3] for row in greedy[:2]]),
        "stop string": llm.generate(PROMPTS[:2], max_new_tokens=8, stop_strings=greedy[0].text[2:4]),
        "context": llm.generate([[5] * 67, [6] * 3], max_new_tokens=6),
    }
    abandoned = iter(llm.stream("Hello", max_new_tokens=50))
    next(abandoned)
    answers["during a stream"] = llm.generate("world", max_new_tokens=3)
    del abandoned
    return answers | {
        "stream": "".join(llm.stream("Hello", max_new_tokens=8)),
        "scores": llm.score(["Hello world", [3, 4, EOS, 5, EOS], [8]]),
    }


def on_both_devices(ascend_keys):
    keys = {"pretrained_model_dir": "model", "output_dir": "out", "model.model_config.seq_length": 70}
    backend = load_backend(load_config(None, keys | ascend_keys), TOKENS)
    ascend = LLM(load_config(None, keys), backend=backend)
    cpu = LLM(load_config(None, keys | {"context.device_target": "CPU", "cpu.kernels": "mindspore"}))
    (decoder := PagedDecoder(cpu.backend)).install()
    return ascend, cpu, decoder


def parameters_of(network):
    return {name: value.asnumpy().astype(np.float32) for name, value in network.parameters_and_names()}


def load_family(family):
    keys = {"pretrained_model_dir": write_family(Path(family), family), "model.model_config.num_blocks": 16}
    network = load_backend(load_config(None, keys | {"output_dir": "out"}), TOKENS).network
    rope = network.model.rotary_pos_emb
    return {"parameters": parameters_of(network), "sines": rope.sin_cache.asnumpy().astype(np.float32)}


def run_current_models():
    small_cache = {"model.model_config.num_blocks": 6, "model.model_config.block_size": 16, "predict_batch_size": 4}
    ascend, cpu, decoder = on_both_devices(small_cache)
    network = ascend.backend.network
    return {
        "CPU": ask(cpu),
        "Ascend": ask(ascend),
        "batches": decoder.batches,
        "free blocks": len(network.block_mgr.block_mem_pool.free_blocks),
        "parameters": parameters_of(network),
        "rope_theta": network.model.rotary_pos_emb.rotary_base,
        "families": {family: load_family(family) for family in SAVED},
    }


def run_legacy_model():
    import_mindformers()  # as a legacy tokenizer does, before the backend starts
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_layers": 2, "num_heads": 4}
    described = sizes | {"type": "LlamaConfig", "n_kv_heads": 2, "param_init_type": "float32", "num_blocks": 16}
    keys = {f"model.model_config.{name}": value for name, value in described.items()}
    keys |= {"use_legacy": True, "model.arch.type": "LlamaForCausalLM", "load_ckpt_format": "safetensors"}
    ascend, cpu, _ = on_both_devices(keys)
    answers = [llm.generate(PROMPTS, max_new_tokens=3) for llm in (ascend, cpu)]
    return *answers, parameters_of(ascend.backend.network)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    write_model(write_tokenizer(folder / "model"), shards=2, **TRANSFORMERS_5)
    result, process = without_a_card(run_current_models, folder)
    return result | {"folder": folder, "stdout": process.stdout, "stderr": process.stderr}


def outcome(completions):
    return [(answer.text, list(answer.token_ids), answer.finish_reason) for answer in completions]


def test_unequal_prompts_get_the_greedy_text_of_the_cpu(qwen3):
    assert outcome(qwen3["Ascend"]["greedy"]) == outcome(qwen3["CPU"]["greedy"])
    assert len({answer.text for answer in qwen3["CPU"]["greedy"]}) == len(PROMPTS)
    assert len(set(qwen3["batches"][0])) > 1


def test_every_sampling_setting_means_the_same(qwen3):
    assert outcome(qwen3["Ascend"]["sampled"]) == outcome(qwen3["CPU"]["sampled"])
    for ascend, cpu in zip(qwen3["Ascend"]["sampled"], qwen3["CPU"]["sampled"], strict=True):
        assert ascend.logprobs == pytest.approx(cpu.logprobs, abs=1e-4)


@pytest.mark.parametrize(("work", "reason"), [("stop ids", "stop"), ("stop string", "stop"), ("context", "length")])
def test_answers_end_where_they_do_on_the_cpu(qwen3, work, reason):
    assert outcome(qwen3["Ascend"][work]) == outcome(qwen3["CPU"][work])
    assert qwen3["Ascend"][work][0].finish_reason == reason
    assert len(qwen3["Ascend"][work][0].token_ids) < 8


def test_streams_can_be_read_interrupted_and_abandoned(qwen3):
    assert qwen3["Ascend"]["stream"] == qwen3["CPU"]["greedy"][0].text
    assert outcome(qwen3["Ascend"]["during a stream"]) == outcome(qwen3["CPU"]["during a stream"])
    assert qwen3["free blocks"] == 6


def test_scores_are_those_of_the_cpu(qwen3):
    assert [len(scores) for scores in qwen3["Ascend"]["scores"]][1:] == [4, 0]
    for ascend, cpu in zip(qwen3["Ascend"]["scores"], qwen3["CPU"]["scores"], strict=True):
        assert ascend == pytest.approx(cpu, abs=1e-4)


def test_rope_theta_of_a_transformers_5_config_reaches_the_model(qwen3):
    assert qwen3["rope_theta"] == 1e6


def test_every_weight_reaches_the_model(qwen3):
    saved, loaded = Weights(qwen3["folder"] / "model"), qwen3["parameters"]
    qkv = np.concatenate([saved[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qkv"])
    assert np.array_equal(loaded["model.decoder.layers.1.self_attention.linear_qkv.weight"], qkv)
    assert np.array_equal(all_values(loaded.values()), all_values(saved.values()))


@pytest.mark.parametrize("family", SAVED)
def test_each_family_gets_its_weights_and_the_rotations_of_transformers(qwen3, family):
    built, saved = qwen3["families"][family], SAVED[family]
    assert np.array_equal(
        all_values(built["parameters"].values()), all_values(Weights(qwen3["folder"] / family).values())
    )
    expected = np.sin(100 * np.array(saved["turns"])) * saved["gain"]
    sines = built["sines"][100]
    assert np.sort(sines[sines != 0]) == pytest.approx(np.sort(np.tile(expected, 2)), abs=0.01)


def test_a_legacy_model_loads_and_answers(tmp_path):
    write_model(write_tokenizer(tmp_path / "model"), model_type="llama", architectures=None, head_dim=None)
    (ascend, cpu, parameters), process = without_a_card(run_legacy_model, tmp_path)
    assert outcome(ascend) == outcome(cpu)
    weights = [tensor for name, tensor in parameters.items() if not name.endswith("_cache")]
    assert np.array_equal(all_values(weights), all_values(Weights(tmp_path / "model").values()))
    assert_logs_are_under_output_dir(tmp_path, process.stdout, process.stderr)


def predict_on_half_of_the_model():
    from launcher.backends.ascend import runtime
    from launcher.backends.cpu.backend import load
    from launcher.modes import predict

    keys = {"pretrained_model_dir": "model", "predict_data": PROMPTS, "generation_config.max_new_tokens": 8}
    networks, load_network = [], runtime.load_network

    def load_and_replace_the_graph(*arguments):
        networks.append(load_network(*arguments))
        PagedDecoder(load(load_config(None, keys | {"cpu.kernels": "mindspore"}))).install()
        return networks[0]

    runtime.load_network = load_and_replace_the_graph
    predict.run(load_config(None, keys | {"save_file": "answers.jsonl", "parallel_config.model_parallel": 2}))
    return networks and parameters_of(networks[0])


def test_two_workers_under_msrun_split_the_weights_and_write_each_answer_once(qwen3, tmp_path):
    model = write_model(write_tokenizer(tmp_path / "model"), **TRANSFORMERS_5)
    halves, _ = without_a_card(predict_on_half_of_the_model, tmp_path, workers=2)
    parts = [half["model.decoder.layers.0.mlp.linear_fc2.weight"] for half in halves]
    assert np.array_equal(np.hstack(parts), Weights(model)["model.layers.0.mlp.down_proj.weight"])
    rows = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == [answer.text for answer in qwen3["CPU"]["greedy"]]


def test_the_logs_go_under_output_dir_only(qwen3):
    assert_logs_are_under_output_dir(qwen3["folder"], qwen3["stdout"], qwen3["stderr"])


def assert_logs_are_under_output_dir(folder, stdout, stderr):
    assert stdout == ""
    assert " - mindformers" not in stderr
    assert "generate speed" in (folder / "out/ascend/log/rank_0/info.log").read_text()
    assert not (folder / "output").exists()
