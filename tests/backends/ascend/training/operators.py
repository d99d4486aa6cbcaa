"""Stand-ins for the operators of MindFormers' training networks that have no CPU kernel.

They are made of MindSpore's stock operators, so gradients flow through them, and the real Trainer takes real steps.
test_operators.py checks each against its operator's documentation.
"""

from itertools import pairwise

import mindspore
import numpy as np
from mindspore import Tensor, ops

HIDDEN = -1e30


def flash_attention(self, query, key, value, shift, drop, padding, mask, prefix, query_ends=None, key_ends=None):
    """The two uses that training makes: a mask for each row, or one long row with a causal triangle for each sample."""
    assert (shift, drop, padding, prefix, self.keep_prob) == (None, None, None, None, 1)
    if query.ndim == 4:
        assert (self.sparse_mode, query.shape[1], query_ends) == (0, self.head_num, None)
        return None, None, None, _attend(query, key, value, mask.asnumpy(), self.scale_value)
    ends = query_ends.asnumpy().tolist()
    assert ends == sorted(ends) == key_ends.asnumpy().tolist()
    assert (self.sparse_mode, query.shape[:2], mask.shape) == (3, (ends[-1], self.head_num), (2048, 2048))
    samples = []
    for start, end in pairwise(sorted({0, *ends})):
        own = (ops.transpose(x[start:end], (1, 0, 2))[None] for x in (query, key, value))
        attended = _attend(*own, np.triu(np.ones((end - start,) * 2), 1), self.scale_value)
        samples.append(ops.transpose(attended[0], (1, 0, 2)))
    return None, None, None, ops.cat(samples)


def _attend(query, key, value, discarded, scale):
    """[batch, heads, tokens, width]. Each key head serves a run of query heads."""
    served = Tensor(np.arange(query.shape[1]) // (query.shape[1] // key.shape[1]))
    key, value = ops.gather(key, served, 1), ops.gather(value, served, 1)
    scores = ops.BatchMatMul(transpose_b=True)(query, key) * scale + Tensor(np.float32(HIDDEN) * (discarded != 0))
    return ops.BatchMatMul()(ops.softmax(scores, -1), value)


def rms_norm(self, x, gamma):
    scale = ops.rsqrt(ops.mean(x * x, -1, True) + self.epsilon)
    return x * scale * gamma, scale


def embedding(self, ids, table, padding_idx=None, max_norm=None, *_):
    assert max_norm is None
    return ops.gather(table, ids, 0)


def outer(self, left, right):
    return left.reshape(-1, 1) * right.reshape(1, -1)


def one_hot(self, indices, depth, on, off):
    return Tensor(np.where(indices.asnumpy()[..., None] == np.arange(depth), on.asnumpy(), off.asnumpy()))


def swiglu(self, x, dim=-1):
    gate, up = ops.split(x, x.shape[dim] // 2, dim)
    return gate * ops.sigmoid(gate) * up


def grouped_matmul(self, inputs, weights, *rest):
    """Each expert's matrix multiplies its own run of rows. `group_list` has where the runs end."""
    (x,), (matrices,), (*unused, ends) = inputs, weights, rest
    assert (self.split_item, self.group_type, set(unused)) == (3, 0, {None})
    runs = enumerate(pairwise([0, *ends.asnumpy().tolist()]))
    return [ops.cat([ops.matmul(x[start:end], matrices[expert]) for expert, (start, end) in runs if end > start])]


def topk(self, x, k, dim=-1):
    indices = Tensor(np.argsort(-x.asnumpy(), dim, kind="stable").take(range(k), dim))
    return ops.gather_elements(x, dim, indices), indices


def sort(self, x, dim=-1):
    return Tensor(np.sort(x.asnumpy(), dim)), Tensor(np.argsort(x.asnumpy(), dim, kind="stable"))


def cumsum(self, x, dim):
    return ops.cumsum(x, dim)


def index_select(self, x, dim, index):
    return ops.gather(x, index, dim)


def fmod(self, x, divisor):
    return Tensor(np.fmod(x.asnumpy(), divisor))


def split_with_size(self, x, sizes, dim=0):
    """A CPU has this one, but in eager mode its gradient misreads a transposed view."""
    return tuple(ops.gather(x, Tensor(np.arange(*run)), dim) for run in pairwise([0, *np.cumsum(sizes)]))


def zeros_like(self, x):
    return Tensor(np.zeros_like(x.asnumpy()))


def move_to(self, x, device, blocking):
    assert device == "CPU"
    return x


STAND_INS = {
    ops.auto_generate.FlashAttentionScore: flash_attention,
    ops.auto_generate.RmsNorm: rms_norm,
    ops.auto_generate.Embedding: embedding,
    ops.auto_generate.Outer: outer,
    ops.auto_generate.OneHotExt: one_hot,
    ops.auto_generate.Swiglu: swiglu,
    ops.auto_generate.GroupedMatmul: grouped_matmul,
    ops.auto_generate.TopkExt: topk,
    ops.auto_generate.SortExt: sort,
    ops.auto_generate.CumsumExt: cumsum,
    ops.auto_generate.IndexSelect: index_select,
    ops.auto_generate.FmodScalar: fmod,
    ops.auto_generate.ZerosLikeExt: zeros_like,
    ops.auto_generate.SplitWithSize: split_with_size,
    ops.MoveTo: move_to,
}


def install():
    """The Trainer still builds its graph-mode network. Only its loop runs eagerly, which is what calls these."""
    # For tensors this small, handing each operator to other threads takes longer than computing it.
    mindspore.runtime.launch_blocking()
    for operator, stand_in in STAND_INS.items():
        operator.__call__ = stand_in
    _call_morphs()
    loop = mindspore.Model.train

    def train(model, *arguments, **keys):
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
        for _, cell in model.train_network.cells_and_names():
            _adapt_to_eager_mode(cell)
        try:
            return loop(model, *arguments, **keys)
        finally:
            mindspore.set_context(mode=mindspore.GRAPH_MODE)

    mindspore.Model.train = train


def _call_morphs():
    """A Morph has no kernel: the graph compiler replaces it by its function."""
    construct = ops.Morph.__init__

    def keep_function(self, function, *arguments, **keys):
        construct(self, function, *arguments, **keys)
        self.plain_function = function

    ops.Morph.__init__ = keep_function
    ops.Morph.__call__ = lambda self, *inputs: self.plain_function(*inputs)


def _adapt_to_eager_mode(cell):
    if hasattr(cell, "ascend_910b_target"):  # find an overflow in the gradients, and not in the card's status register
        cell.ascend_910a_target, cell.ascend_910b_target, cell.enable_allfinite = False, True, False
        cell._ascend_check_overflow_mode = "INFNAN_MODE"
    if hasattr(cell, "core_attention"):  # the card's attention takes only 16 bits, which would blur comparisons
        cell.cast = lambda x, dtype: x if dtype == mindspore.float16 else x.astype(dtype)
    if hasattr(cell, "use_shared_expert_gate"):  # it unpacks three values into two, which only graph mode allows
        mlp = type(cell).__mro__[1].construct
        cell.construct = lambda hidden_states: mlp(cell, hidden_states)[:2]
