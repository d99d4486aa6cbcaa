"""FP8 blocks that the edge of a matrix cuts short. tests/experts has whole blocks, against transformers."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from launcher.checkpoint.weights import Weights
from launcher.models.layout import Layout

BLOCK = (4, 3)


@pytest.mark.parametrize("storage", ["float32", "bfloat16"])
def test_stacked_experts_whose_up_projection_starts_inside_a_block(tmp_path, storage):
    random = np.random.default_rng(0)
    codes = (random.standard_normal((2, 10, 7)) * 50).astype(ml_dtypes.float8_e4m3fn)
    scales = random.random((2, 3, 3), np.float32)
    tensors = {"mlp.experts.gate_up_proj": codes, "mlp.experts.gate_up_proj_scale_inv": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    exact = codes.astype(np.float32) * np.kron(scales, np.ones(BLOCK, np.float32))[:, :10, :7]
    names = [f"mlp.experts.{expert}.{module}_proj.weight" for expert in (0, 1) for module in ("gate", "up")]

    weights = Weights(tmp_path)
    weights.check(SimpleNamespace(tensor_shapes=lambda: dict.fromkeys(names, (5, 7)), layout=Layout(fp8_block=BLOCK)))
    weights.dequantize_for(storage)

    for name, expected in zip(names, exact.reshape(4, 5, 7), strict=True):
        assert weights[name].dtype.name == storage
        np.testing.assert_array_equal(weights[name], expected.astype(weights[name].dtype))
