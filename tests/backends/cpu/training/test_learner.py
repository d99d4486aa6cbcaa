import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from launcher import load_config
from launcher.backends.cpu.training.batch import Sample
from launcher.backends.cpu.training.learner import Learner
from launcher.backends.cpu.training.plan import TrainingPlan
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.weights import Weights
from launcher.models.spec import ModelSpec
from tests.references import record_training as reference

RECORD = json.loads(reference.FILE.read_text())
GRADIENTS = load_file(reference.GRADIENTS)


@pytest.fixture
def learn(tmp_path):
    """The loss of a case's samples, and the gradient as an adapter."""

    def learn(case, dropout=0.0, seed=(0,), dtype="float32", **cpu):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        samples = [Sample(*pair) for pair in reference.write_case(case, folder)]
        config = load_config(None, {"model.model_config.compute_dtype": dtype, "cpu": {"threads": 1} | cpu})
        spec, weights = ModelSpec.read(folder), Weights(folder)
        adapter = Adapter.read(folder / "adapter", spec)
        learner = Learner(spec, weights, adapter, TrainingPlan.make(config, spec, weights, adapter, longest=70))
        loss, gradient = learner.loss_and_gradient(adapter.flatten(), samples, dropout, seed)
        assert (learner.loss(adapter.flatten(), samples) == pytest.approx(loss, abs=1e-6)) == (dropout == 0)
        return loss, adapter.unflatten(gradient)

    return learn


def assert_matches_peft(case, loss, gradient, tolerance):
    assert loss == pytest.approx(RECORD["loss"][case], abs=tolerance)
    assert 2 * len(gradient.pairs) == sum(key.startswith(f"{case}/") for key in GRADIENTS)
    for name, pair in gradient.pairs.items():
        for letter, ours in (("A", pair.a), ("B", pair.b)):
            theirs = GRADIENTS[f"{case}/{name}.lora_{letter}"]
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max(), err_msg=name)


@pytest.mark.parametrize("kernels", ["numba", "mindspore"])
@pytest.mark.parametrize("case", reference.CASES)
def test_loss_and_gradients_match_peft(learn, case, kernels):
    assert_matches_peft(case, *learn(case, kernels=kernels), tolerance=1e-4)


def test_bfloat16_stays_close(learn):
    assert_matches_peft("qwen3", *learn("qwen3", dtype="bfloat16"), tolerance=3e-2)


@pytest.mark.parametrize("tokens", [1, 80])
def test_the_split_into_passes_changes_nothing(learn, tokens):
    assert_matches_peft("qwen3", *learn("qwen3", max_step_tokens=tokens), tolerance=1e-4)


def test_the_number_of_threads_changes_no_bit(learn):
    (one_loss, one), (three_loss, three) = learn("qwen3", threads=1), learn("qwen3", threads=3)
    assert one_loss == three_loss
    assert np.array_equal(one.flatten(), three.flatten())


def test_dropout_has_the_gradient_that_mindspore_derives_however_the_step_is_split(learn):
    case = "llama with biases and odd sizes"
    loss, gradient = learn(case, dropout=0.3, max_step_tokens=80)
    stock_loss, stock_gradient = learn(case, dropout=0.3, kernels="mindspore")
    assert loss == pytest.approx(stock_loss, abs=1e-5)
    np.testing.assert_allclose(gradient.flatten(), stock_gradient.flatten(), atol=1e-5)
    assert learn(case, dropout=0.3, seed=(1,))[0] != pytest.approx(loss, abs=1e-4)
