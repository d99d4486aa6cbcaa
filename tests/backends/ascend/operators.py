"""NumPy stand-ins for the inference operators that have no CPU kernel. MindFormers' own Cells do everything else.

Each function takes the operator and then its inputs, as arrays that share memory with the tensors. It asserts whatever
it does not implement. test_operators.py checks each against the operator's documentation.
"""

import numpy as np

STAND_INS = {}
ROTATE_HALF, INTERLEAVED = 2, 3


def stands_in_for(name):
    def register(function):
        STAND_INS[name] = function
        return function

    return register


def install():
    from mindspore import Tensor, runtime
    from mindspore.ops import auto_generate

    runtime.launch_blocking()  # each stand-in waits for its inputs, so a queue of operators would only cost time

    def unwrap(value):
        if isinstance(value, list | tuple):
            return [unwrap(item) for item in value]
        return value.asnumpy() if isinstance(value, Tensor) else value

    def wrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap, value))
        return Tensor(value.copy()) if isinstance(value, np.ndarray) else value

    def as_call(function):
        return lambda operator, *inputs, **named: wrap(
            function(operator, *unwrap(inputs), **{key: unwrap(value) for key, value in named.items()})
        )

    for name, function in STAND_INS.items():
        getattr(auto_generate, name).__call__ = as_call(function)
    Tensor.scatter_ = lambda x, dim, index, value: scatter_value(x.asnumpy(), dim, index.asnumpy(), value)


def segments(lengths):
    ends = np.cumsum(lengths)
    return [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]


def descending(x):
    return np.argsort(-x, axis=-1, kind="stable")


def attention(query, key, value, scale, bias):
    """[tokens, heads, size] each. Consecutive query heads share a key head."""
    tokens, heads, size = query.shape
    grouped = query.reshape(tokens, key.shape[1], -1, size).transpose(1, 2, 0, 3)
    scores = grouped @ key.transpose(1, 2, 0)[:, None] * np.float32(scale) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = weights @ value.transpose(1, 0, 2)[:, None] / weights.sum(-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, heads * value.shape[-1]).astype(query.dtype)


@stands_in_for("RmsNorm")
def rms_norm(operator, x, gamma):
    rstd = (np.mean(x * x, -1, keepdims=True) + np.float32(operator.epsilon)) ** -0.5
    return x * rstd * gamma, rstd


@stands_in_for("ApplyRotaryPosEmb")
def apply_rotary_pos_emb(operator, query, key, cos, sin, lengths):
    """There is a row of `cos` for each token or, in a prefill, for each position."""
    tokens = query.size // query.shape[-1]
    if len(cos) != tokens:
        assert lengths.sum() == tokens
        positions = np.concatenate([range(length) for length in lengths])
        cos, sin = cos[positions], sin[positions]
    size = cos.shape[1]
    pairs = np.arange(size // 2)
    first, second = {ROTATE_HALF: (pairs, pairs + size // 2), INTERLEAVED: (2 * pairs, 2 * pairs + 1)}[
        operator.cos_format
    ]

    def rotated(flat):
        x = flat.reshape(tokens, -1, size)
        quarter_turn = np.empty_like(x)
        quarter_turn[..., first], quarter_turn[..., second] = -x[..., second], x[..., first]
        return (x * cos[:, None] + quarter_turn * sin[:, None]).reshape(flat.shape)

    return rotated(query), rotated(key)


@stands_in_for("ReshapeAndCache")
def reshape_and_cache(_, key, value, key_cache, value_cache, slot_mapping):
    assert slot_mapping.dtype == np.int32 and slot_mapping.min() >= 0
    for new, cache in [(key, key_cache)] + [(value, value_cache)] * (value is not None):
        slots = cache.reshape(cache.shape[0] * cache.shape[1], -1)
        slots[slot_mapping] = new.reshape(len(slot_mapping), -1)
    return key


@stands_in_for("FlashAttentionScore")
def flash_attention_score(operator, query, key, value, shift, drop, padding, mask, prefix, q_lengths, kv_lengths):
    """The TH layout: texts end to end. A 128 x 128 corner of the causal mask stands for all of it."""
    assert shift is drop is padding is prefix is None
    assert np.array_equal(mask, np.triu(np.full((128, 128), -10000), 1))
    assert np.array_equal(q_lengths, kv_lengths) and q_lengths.sum() == len(query)
    size = query.shape[1] // operator.head_num
    query, key, value = (x.reshape(len(x), -1, size) for x in (query, key, value))
    outputs = [
        attention(query[text], key[text], value[text], operator.scale_value, np.where(np.tri(length), 0, -np.inf))
        for text, length in zip(segments(q_lengths), q_lengths, strict=True)
    ]
    return None, None, None, np.concatenate(outputs)


@stands_in_for("PagedAttention")
def paged_attention(operator, query, key_cache, value_cache, block_tables, context_lens, *optional):
    """Nothing but the mask keeps a token from seeing later ones. With latent attention, a value is part of its key."""
    scale, offset, mask, q_lens = optional or (None, None, np.zeros((1, 1)), np.ones(len(query), int))
    leading_shape, context_lens = query.shape[:-1], context_lens.ravel()
    assert scale is offset is None and q_lens.sum() == len(query) and key_cache.shape[2] == operator.kv_head_num
    if mask.shape == (1, 1):
        mask = np.zeros((len(query), context_lens.max()), query.dtype)
    assert mask.shape == (len(query), context_lens.max())
    query, outputs = query.reshape(len(query), operator.head_num, -1), []
    for rows, table, length in zip(segments(q_lens), block_tables, context_lens, strict=True):
        key, value = (cache[table].reshape(-1, *cache.shape[2:])[:length] for cache in (key_cache, value_cache))
        value = value[..., : operator.mla_v_dim or None]
        outputs.append(attention(query[rows], key, value, operator.scale_value, mask[rows, :length]))
    return np.concatenate(outputs).reshape(*leading_shape, -1)


@stands_in_for("TopkExt")
def topk(_, x, k, dim=-1, largest=True, sorted=True):
    assert largest and dim in (-1, x.ndim - 1)
    indices = descending(x)[..., :k]
    return np.take_along_axis(x, indices, -1), indices


@stands_in_for("LogSumExp")
def logsumexp(_, x, dim, keepdim=False):
    (dim,) = np.atleast_1d(dim)
    return np.logaddexp.reduce(x.astype(np.float64), dim, keepdims=keepdim).astype(x.dtype)


@stands_in_for("CumsumExt")
def cumsum(_, x, dim, dtype=None):
    assert dtype is None
    return np.cumsum(x, dim)


@stands_in_for("IndexSelect")
def index_select(_, x, dim, index):
    return np.take(x, index, dim)


@stands_in_for("ZerosLikeExt")
def zeros_like(_, x, dtype=None):
    assert dtype is None
    return np.zeros_like(x)


def scatter_value(x, dim, index, value):
    """`Tensor.scatter_`, a method that does not go through an operator's class."""
    np.put_along_axis(x, index, value, dim)


@stands_in_for("FusedAddTopKDiv")
def fused_add_topk_div(_, x, bias, group_num, group_topk, n, k, activate_type, is_norm, scale):
    """Sigmoid and bias; the best groups, by the sum of their `n` best; the `k` best experts in those groups."""
    assert activate_type == 0 and is_norm
    scores = 1 / (1 + np.exp(-x))
    groups = (scores + bias).reshape(len(x), group_num, -1)
    dropped = descending(np.sort(groups)[..., -n:].sum(-1))[:, group_topk:]
    groups[np.arange(len(x))[:, None], dropped] = 0
    experts = descending(groups.reshape(x.shape))[:, :k]
    weights = np.take_along_axis(scores, experts, 1)
    return weights / weights.sum(1, keepdims=True) * np.float32(scale), experts.astype(np.int32)


@stands_in_for("MoeInitRoutingV2")
def moe_init_routing_v2(_, x, expert_idx, *, active_num, expert_num, drop_pad_mode, **options):
    """A copy of each token for each of its experts, sorted by expert; where each copy went; each expert's count."""
    assert active_num == drop_pad_mode == 0 and options["expert_tokens_count_or_cumsum_flag"] == 2
    sources = np.argsort(expert_idx, axis=None, kind="stable")
    destinations = np.empty(len(sources), np.int32)
    destinations[sources] = range(len(sources))
    counts = np.array([np.count_nonzero(expert_idx == expert) for expert in range(expert_num)], np.int32)
    return x.repeat(expert_idx.shape[1], 0)[sources], destinations, counts, None


@stands_in_for("GroupedMatmulV4")
def grouped_matmul_v4(_, x, weight, *others, split_item, group_type, group_list_type):
    *quantization, group_list = others
    assert quantization == [None] * 6 and (split_item, group_type, group_list_type) == (3, 0, 1)
    return [np.concatenate([x[0][rows] @ matrix for rows, matrix in zip(segments(group_list), weight[0], strict=True)])]


@stands_in_for("MoeTokenUnpermute")
def moe_token_unpermute(_, permuted_tokens, sorted_indices, probs, padded_mode=False, restore_shape=None):
    assert not padded_mode and restore_shape is None
    copies = permuted_tokens[sorted_indices].reshape(*probs.shape, -1)
    return (copies * probs[..., None]).sum(1)
