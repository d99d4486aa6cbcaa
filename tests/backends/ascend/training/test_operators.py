"""Each stand-in against the example or the formula in its operator's documentation."""

import numpy as np
import pytest
from mindspore import Tensor, ops

from tests.backends.ascend.training.operators import STAND_INS

generated = ops.auto_generate
ROWS = [[1.0, 2, 3], [1, 2, 3]]
SCORES = [[0.5368, 0.2447, 0.4302, 0.9673], [0.4388, 0.6525, 0.4685, 0.1868]]


def tensor(values):
    array = np.array(values)
    return Tensor(array.astype(np.float32) if array.dtype == np.float64 else array)


def call(operator, *inputs):
    inputs = [tensor(value) if isinstance(value, list | np.ndarray) else value for value in inputs]
    outputs = STAND_INS[type(operator)](operator, *inputs)
    return [
        output.asnumpy()
        for output in (outputs if isinstance(outputs, tuple | list) else [outputs])
        if output is not None
    ]


EXAMPLES = [
    (generated.RmsNorm(1e-6), (ROWS, [1.0, 1, 1]), [[[0.46290997, 0.92581993, 1.3887299]] * 2, [[0.46290997]] * 2]),
    (generated.Embedding(), ([[1, 0, 1]], SCORES), [[[SCORES[1], SCORES[0], SCORES[1]]]]),
    (generated.Outer(), ([1, 2, 3], [4, 5, 6]), [[[4, 5, 6], [8, 10, 12], [12, 15, 18]]]),
    (generated.OneHotExt(), ([0, 1, 2], 3, Tensor(1), Tensor(0)), [np.eye(3)]),
    (
        generated.Swiglu(),
        ([[-0.12, 0.123, 31.122], [2.1223, 4.1212121217, 0.3123]], 0),
        [[[-0.11970687, 0.2690224, 9.7194]]],
    ),
    (generated.TopkExt(), (SCORES, 2, 1), [[[0.9673, 0.5368], [0.6525, 0.4685]], [[3, 0], [1, 2]]]),
    (generated.SortExt(), ([[8.0, 2, 1], [5, 9, 3]],), [[[1, 2, 8], [3, 5, 9]], [[2, 1, 0], [2, 0, 1]]]),
    (generated.CumsumExt(), ([[3, 4, 6, 10], [1, 6, 7, 9]], 1), [[[3, 7, 13, 23], [1, 7, 14, 23]]]),
    (generated.IndexSelect(), (np.arange(16.0).reshape(2, 2, 4), 1, [0]), [[[[0, 1, 2, 3]], [[8, 9, 10, 11]]]]),
    (generated.FmodScalar(), ([-4.0, -3.5, 0, 3.5, 4], 2.5), [[-1.5, -1, 0, 1, 1.5]]),
    (generated.ZerosLikeExt(), (ROWS,), [np.zeros((2, 3))]),
    (generated.SplitWithSize(), (ROWS, (2, 1), -1), [[[1, 2]] * 2, [[3]] * 2]),
    (ops.MoveTo(), (ROWS, "CPU", True), [ROWS]),
]


@pytest.mark.parametrize(("operator", "inputs", "expected"), EXAMPLES, ids=[case[0].name for case in EXAMPLES])
def test_the_documented_example(operator, inputs, expected):
    for output, values in zip(call(operator, *inputs), expected, strict=True):
        np.testing.assert_allclose(output, np.array(values, float), rtol=1e-5)
        assert output.shape == np.shape(values)


def test_grouped_matmul_gives_each_run_of_rows_its_own_matrix():
    random = np.random.default_rng(0)
    x, matrices = random.random((5, 3)), random.random((3, 3, 2))
    operator = generated.GroupedMatmul(split_item=3, group_type=0)
    (output,) = STAND_INS[type(operator)](operator, [tensor(x)], [tensor(matrices)], *[None] * 5, tensor([2, 2, 5]))
    np.testing.assert_allclose(output.asnumpy(), [x[row] @ matrices[0 if row < 2 else 2] for row in range(5)], 1e-5)


def attention_formula(query, key, value, discarded, scale):
    """Softmax(Mask(scale * query * key^T)) * value, one query at a time, for [tokens, heads, width]."""
    output = np.zeros_like(query)
    for token, head in np.ndindex(query.shape[:2]):
        kept, key_head = np.flatnonzero(discarded[token] == 0), head // (query.shape[1] // key.shape[1])
        weights = np.exp(scale * key[kept, key_head] @ query[token, head])
        output[token, head] = weights / weights.sum() @ value[kept, key_head]
    return output


@pytest.fixture
def qkv():
    random = np.random.default_rng(0)
    return [random.standard_normal((6, heads, 16)) for heads in (4, 2, 2)]


def test_attention_discards_where_the_mask_is_one(qkv):
    discarded = (np.random.default_rng(1).random((6, 6)) < 0.5) & ~np.eye(6, dtype=bool)
    operator = generated.FlashAttentionScore(4, scale_value=0.3, input_layout="BNSD", sparse_mode=0)
    batch = [x.swapaxes(0, 1)[None] for x in qkv]
    (output,) = call(operator, *batch, None, None, None, discarded[None, None].astype(np.uint8), None)
    np.testing.assert_allclose(output[0].swapaxes(0, 1), attention_formula(*qkv, discarded, 0.3), atol=1e-5)


def test_attention_over_joined_samples_is_causal_within_each(qkv):
    sample, ends = np.array([0, 0, 0, 0, 1, 1]), [4, 6, 6]
    discarded = (sample[:, None] != sample) | ~np.tri(6, dtype=bool)
    operator = generated.FlashAttentionScore(4, scale_value=0.3, input_layout="TND", sparse_mode=3)
    (output,) = call(operator, *qkv, None, None, None, 1 - np.tri(2048, dtype=np.uint8), None, ends, ends)
    np.testing.assert_allclose(output, attention_formula(*qkv, discarded, 0.3), atol=1e-5)


def test_every_stand_in_is_checked():
    checked = {type(operator) for operator, _, _ in EXAMPLES}
    assert set(STAND_INS) - checked == {generated.FlashAttentionScore, generated.GroupedMatmul}
