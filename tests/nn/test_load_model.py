"""`load_model` against transformers. A prefix of TOKENS has a prefix of the recorded log-probabilities."""

import json
from concurrent.futures import ThreadPoolExecutor

import mindspore
import numpy as np
import pytest
from mindspore import Tensor
from safetensors.numpy import load_file, save_file

from launcher import InputError, load_model
from tests.models import TINY, mindspore_mode, tensor_shapes, write_model
from tests.nn.batches import CALLS, OTHER_CALLS, PADDED, assert_scores, ints
from tests.references import record_training
from tests.references.record_decoder import FILE, MODELS, TOKENS

REFERENCE = json.loads(FILE.read_text())
ONE_OF_EACH_FAMILY = ["qwen3 yarn", "qwen2 upper window", "llama with biases and odd sizes", "mistral window"]


def assert_matches(network, name, calls):
    assert_scores(network, calls, lambda _: REFERENCE[name])


@pytest.mark.parametrize("kernels", ["mindspore", "numba"])
@pytest.mark.parametrize("name", MODELS)
def test_padded_and_packed_batches_match_transformers(name, kernels, tmp_path):
    assert_matches(load_model(write_model(tmp_path, **MODELS[name]), kernels=kernels), name, CALLS + OTHER_CALLS)


@pytest.mark.parametrize("kernels", ["mindspore", "numba"])
@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_graph_mode_matches_transformers(name, kernels, tmp_path):
    with mindspore_mode(mindspore.GRAPH_MODE):
        network = load_model(write_model(tmp_path, **MODELS[name]), kernels=kernels)
        assert_matches(network, name, CALLS + OTHER_CALLS * (name == "mistral window"))


@pytest.mark.parametrize("tied", [False, True])
def test_parameters_are_the_checkpoints_tensors_by_name(tied, tmp_path):
    parameters = load_model(write_model(tmp_path, tie_word_embeddings=tied)).parameters_dict()
    assert set(parameters) == set(tensor_shapes(TINY | {"tie_word_embeddings": tied}))
    for name, values in load_file(tmp_path / "model.safetensors").items():
        assert parameters[name].dtype == mindspore.float32
        np.testing.assert_array_equal(parameters[name].asnumpy(), values.astype(np.float32))


def test_a_tied_matrix_that_is_stored_twice_is_one_parameter(tmp_path):
    file = write_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, file)
    network = load_model(tmp_path)
    assert network.lm_head.weight is network.model.embed_tokens.weight


def test_graph_mode_gives_the_gradients_of_pynative_mode(tiny_model):
    def gradients():
        network = load_model(tiny_model)

        def loss(ids, mask):
            return network(ids, attention_mask=mask)[:, -1].square().mean()

        found = mindspore.grad(loss, None, network.trainable_params())(
            ints(PADDED[1]), ints(PADDED[2]["mask"]["attention_mask"])
        )
        return np.concatenate([gradient.asnumpy().ravel() for gradient in found])

    eager = gradients()
    with mindspore_mode(mindspore.GRAPH_MODE):
        np.testing.assert_allclose(gradients(), eager, atol=1e-5)
    assert np.abs(eager).max() > 1e-3


@pytest.mark.parametrize("kernels", ["mindspore", "numba"])
def test_an_adapter_is_merged_in_as_peft_does(kernels, tmp_path):
    expected = json.loads(record_training.FILE.read_text())["uneven"]
    adapter = record_training.write_uneven_adapter(write_model(tmp_path), expected["settings"])
    logits = load_model(tmp_path, kernels=kernels, adapter_dir=str(adapter))(ints([record_training.PROMPT]))
    np.testing.assert_allclose(logits.asnumpy()[0, -1, :20], expected["logits"], atol=1e-4)


@pytest.mark.parametrize("kernels", ["mindspore", "numba"])
def test_a_hook_sees_a_layers_output(tiny_model, kernels):
    network, shapes = load_model(tiny_model, kernels=kernels), []
    network.model.layers[0].register_forward_hook(lambda cell, inputs, output: shapes.append(output.shape[-2:]))
    assert network.model(ints([[3, 4, 5]])).shape == (1, 3, 64)
    assert shapes == [(3, 64)]


def test_attention_dropout_applies_only_in_training(tmp_path):
    network, ids = load_model(write_model(tmp_path, attention_dropout=0.5)), ints([TOKENS])
    assert_matches(network, "qwen3", CALLS[:1])
    assert not np.allclose(network(ids).asnumpy(), network.set_train()(ids).asnumpy(), atol=0.01)


@pytest.mark.parametrize(
    ("kernels", "arguments", "message"),
    [
        ("mindspore", {"attention_mask": Tensor(np.zeros((1, 1, 3, 3), np.float32))}, "attention_mask must be"),
        ("mindspore", {"input_ids": ints([3, 4, 5])}, "input_ids must be"),
        ("numba", {"attention_mask": ints([[[[0, 1, 1], [0, 0, 1], [1, 0, 0]]]])}, "separates packed samples"),
        ("numba", {"input_ids": ints([[3, 320]])}, "from 0 to 319"),
    ],
)
def test_inputs_that_would_be_misread_are_refused(tiny_model, kernels, arguments, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny_model, kernels=kernels)(**{"input_ids": ints([[3, 4, 5]])} | arguments)


def test_unknown_kernels_are_refused(tiny_model):
    with pytest.raises(InputError, match="numba"):
        load_model(tiny_model, kernels="torch")


def test_a_model_that_does_not_fit_is_refused_before_it_loads(tiny_model, monkeypatch):
    monkeypatch.setattr("launcher.backends.cpu.backend.available_memory", lambda: 100_000)
    with pytest.raises(InputError, match="GB in float32"):
        load_model(tiny_model)


def test_threads_that_share_a_network_on_the_kernels_get_the_results_of_a_lone_call(tiny_model):
    network, rows = load_model(tiny_model, kernels="numba"), [ints([TOKENS[start:]]) for start in range(32)]
    alone = [network(row).asnumpy() for row in rows]
    with ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(network, rows), alone, strict=True):
            np.testing.assert_array_equal(found.asnumpy(), expected)
