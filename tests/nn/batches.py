"""Padded and packed batches whose samples are prefixes of TOKENS."""

import numpy as np
from mindspore import Tensor

from tests.references.record_decoder import TOKENS

WIDTH = 70


def make_batch(*rows):
    """A row is a list of sample lengths, in which a negative number is that much padding."""
    ids = [[token for n in row for token in (TOKENS[:n] if n > 0 else [7] * -n)] for row in rows]
    mask = [[int(n > 0) for n in row for _ in range(abs(n))] for row in rows]
    positions = [[place for n in row for place in range(abs(n))] for row in rows]
    ends = np.array([np.pad(np.cumsum(np.abs(row)), (0, 3 - len(row)), "edge") for row in rows])
    samples = (np.arange(WIDTH)[:, None] >= ends[:, None]).sum(-1)
    dense = (samples[:, :, None] != samples[:, None]) | ~np.tri(WIDTH, dtype=bool)
    arguments = {
        "mask": {"attention_mask": mask},
        "mask and positions": {"attention_mask": mask, "position_ids": positions},
        "positions": {"position_ids": positions},
        "ends": {"actual_seq_len": ends, "position_ids": positions},
        "ends through the batch": {"actual_seq_len": (ends + WIDTH * np.arange(len(rows))[:, None]).ravel()},
        "dense mask": {"attention_mask": dense[:, None]},
    }
    return rows, ids, arguments


PADDED = make_batch([70], [-25, 45], [38, -32])
PACKED = make_batch([20, 45, -5], [1, 67, 2])
CALLS = [(PADDED, "mask"), (PACKED, "ends"), (PACKED, "positions")]
OTHER_CALLS = [(PADDED, "mask and positions"), (PACKED, "ends through the batch"), (PACKED, "dense mask")]


def ints(values):
    return Tensor(np.array(values, np.int32))


def assert_scores(network, calls, expected):
    """`expected(length)` gives the log-probabilities of a sample of that length, and may go on past it."""
    for (rows, ids, arguments), kind in calls:
        logits = network(ints(ids), **{key: ints(value) for key, value in arguments[kind].items()}).asnumpy()
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        for row, own in zip(rows, logprobs, strict=True):
            for start, length in zip(np.cumsum([0, *np.abs(row)]), row, strict=False):
                if length > 0:
                    found = own[start + np.arange(length), TOKENS[1 : length + 1]]
                    np.testing.assert_allclose(found, expected(length)[:length], atol=1e-4, err_msg=kind)
