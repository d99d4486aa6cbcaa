"""Each stand-in against its operator's documentation: the example there if it has one, and otherwise its formula."""

import math
from types import SimpleNamespace as Operator

import numpy as np
import pytest

from tests.backends.ascend import operators

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def attend(query, keys, values, scale):
    """softmax(scale q K) V, for one head of one token."""
    weights = [math.exp(scale * float(query @ key)) for key in keys]
    return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)


def test_rms_norm_gives_the_example_of_ops_rms_norm():
    y, rstd = operators.rms_norm(Operator(epsilon=1e-6), np.float32([[1, 2, 3]]), np.float32([1, 1, 2]))
    assert y[0] == pytest.approx([0.46290997, 0.92581993, 2 * 1.3887299])
    assert rstd[0] == pytest.approx([0.46290997])


@pytest.mark.parametrize(
    ("cos_format", "layout", "pair"),
    [(operators.ROTATE_HALF, [0, 1, 0, 1], [1, 3]), (operators.INTERLEAVED, [0, 0, 1, 1], [2, 3])],
)
@pytest.mark.parametrize("is_prefill", [True, False])
def test_rope_multiplies_each_pair_by_its_angle(cos_format, layout, pair, is_prefill):
    """MindSpore documents nothing of it. MindFormers' RotaryPosEmbMode names the two formats."""
    positions, angles = [0, 1, 0, 1, 2], np.outer(range(8), [1.0, 0.3])[:, layout]
    angles = angles if is_prefill else angles[positions]
    query, key = normal(5, 8), normal(5, 4)
    rotated = operators.apply_rotary_pos_emb(
        Operator(cos_format=cos_format), query, key, np.cos(angles), np.sin(angles), np.array([2, 3])
    )
    for before, after in zip((query[:, 4:], key), (rotated[0][:, 4:], rotated[1]), strict=True):
        assert after[:, pair] @ [1, 1j] == pytest.approx(before[:, pair] @ [1, 1j] * np.exp(0.3j * np.array(positions)))


def test_reshape_and_cache_writes_slot_n_to_its_block_and_offset():
    key, value, caches = normal(2, 6), normal(2, 6), np.zeros((2, 3, 4, 2, 3), np.float32)
    operators.reshape_and_cache(None, key, value, *caches, np.int32([9, 2]))
    assert np.array_equal(caches[0, 2, 1].ravel(), key[0]) and np.array_equal(caches[1, 0, 2].ravel(), value[1])
    assert np.count_nonzero(caches) == key.size + value.size


def test_flash_attention_is_causal_within_each_text_and_groups_heads():
    query, key, value, lengths = normal(5, 4, 3), normal(5, 2, 3), normal(5, 2, 3), np.array([2, 3])
    flat, mask = (x.reshape(5, -1) for x in (query, key, value)), np.triu(np.full((128, 128), -10000), 1)
    *_, output = operators.flash_attention_score(
        Operator(head_num=4, scale_value=0.4), *flat, None, None, None, mask, None, lengths, lengths
    )
    for token, seen in {1: slice(0, 2), 2: slice(2, 3), 3: slice(2, 4)}.items():
        expected = [attend(query[token, h], key[seen, h // 2], value[seen, h // 2], 0.4) for h in range(4)]
        assert output[token] == pytest.approx(np.ravel(expected), abs=1e-5)


@pytest.mark.parametrize("mla_v_dim", [0, 2])
def test_paged_attention_reads_context_lens_slots_through_the_block_table_and_adds_the_mask(mla_v_dim):
    query, key_cache, value_cache = normal(3, 2, 3), normal(4, 2, 1, 3), normal(4, 2, 1, 3)
    operator, mask = Operator(head_num=2, kv_head_num=1, scale_value=0.4, mla_v_dim=mla_v_dim), np.zeros((3, 3))
    mask[0, 2] = -10000
    tables, lengths, q_lengths = np.array([[3, 1], [2, 0]]), np.array([3, 1]), np.array([2, 1])
    output = operators.paged_attention(
        operator, query.reshape(3, -1), key_cache, value_cache, tables, lengths, None, None, mask, q_lengths
    )
    for token, slots in enumerate([[6, 7], [6, 7, 2], [4]]):
        keys, values = key_cache.reshape(8, 3)[slots], value_cache.reshape(8, 3)[slots, : mla_v_dim or 3]
        expected = [attend(head, keys, values, 0.4) for head in query[token]]
        assert output[token] == pytest.approx(np.ravel(expected), abs=1e-5)


def test_the_small_operators_give_the_examples_of_mint():
    x = np.float32([[0.5368, 0.2447, 0.4302, 0.9673], [0.4388, 0.6525, 0.4685, 0.1868]])
    values, indices = operators.topk(None, x, 2, 1)
    assert indices.tolist() == [[3, 0], [1, 2]] and np.array_equal(values, np.float32([x[0, [3, 0]], x[1, [1, 2]]]))
    assert operators.cumsum(None, np.array([[3, 4], [1, 6], [4, 3]]), 0).tolist() == [[3, 4], [4, 10], [8, 13]]
    selected = operators.index_select(None, np.arange(16).reshape(2, 2, 4), 1, np.array([0]))
    assert selected.tolist() == [[[0, 1, 2, 3]], [[8, 9, 10, 11]]]
    assert operators.logsumexp(None, x, 1) == pytest.approx([math.log(sum(map(math.exp, row))) for row in x])
    zeros = operators.zeros_like(None, x)
    operators.scatter_value(zeros, 1, np.array([[2], [0]]), 1)
    assert zeros.tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]


def test_fused_add_topk_div_chooses_with_the_bias_and_weighs_without_it():
    """Documented with ms_custom_ops as sigmoid, add, group top-k, gather, sum, divide and multiply."""
    scores, bias = np.array([[0.9, 0.1, 0.4, 0.5, 0.6, 0.3]]), np.array([0, 0, 0.3, 0, 0, 0])
    weights, experts = operators.fused_add_topk_div(None, np.log(scores / (1 - scores)), bias, 3, 1, 2, 2, 0, True, 2.5)
    assert experts.tolist() == [[2, 3]]  # the groups' sums are 1.0, 1.2 and 0.9
    assert weights[0] == pytest.approx([2.5 * 0.4 / 0.9, 2.5 * 0.5 / 0.9])


def test_moe_init_routing_sorts_the_example_of_its_docstring_by_expert():
    x, experts = np.array([[10.0], [11.0], [12.0]]), np.array([[0, 1, 1], [2, 1, 1], [0, 0, 0]])
    expanded, row_idx, counts, _ = operators.moe_init_routing_v2(
        None, x, experts, active_num=0, expert_num=4, drop_pad_mode=0, expert_tokens_count_or_cumsum_flag=2
    )
    assert expanded.ravel().tolist() == [10, 12, 12, 12, 10, 10, 11, 11, 11]
    assert row_idx.tolist() == [0, 4, 5, 8, 6, 7, 1, 2, 3]
    assert counts.tolist() == [4, 4, 1, 0]


def test_grouped_matmul_takes_group_sizes_and_multiplies_each_group_by_its_own_matrix():
    x, weight = normal(3, 4), normal(3, 4, 2)
    (y,) = operators.grouped_matmul_v4(
        None, [x], [weight], *[None] * 6, np.array([1, 0, 2]), split_item=3, group_type=0, group_list_type=1
    )
    assert y == pytest.approx(np.array([x[0] @ weight[0], x[1] @ weight[2], x[2] @ weight[2]]), abs=1e-5)


def test_moe_token_unpermute_restores_the_example_of_its_docstring_and_weighs_it():
    permuted, indices = np.array([[1], [0], [0], [3], [2], [1], [2], [3]]), np.array([0, 6, 7, 5, 3, 1, 2, 4])
    merged = operators.moe_token_unpermute(None, permuted, indices, np.array([[1, 10]] * 4))
    assert merged.ravel().tolist() == [21, 13, 3, 20]
