"""The engine's Model on MindSpore's own operators: the decoder as it is, with a KV cache behind each attention."""

from collections.abc import Mapping

import numpy as np
from mindspore import Tensor, ops

from launcher.backends.cpu.runtime import ONE_PASS_AT_A_TIME
from launcher.engine.batch import Batch
from launcher.engine.blocks import BLOCK_SIZE
from launcher.models.spec import ModelSpec
from launcher.nn.cell import Cell, make_eager, tensor
from launcher.nn.decoder import CausalLM, load_weights
from launcher.nn.layers import DotProductAttention


class CachedAttention(Cell):
    """Takes a Batch in place of a mask, and lets each of its spans attend to its own keys and values in the cache."""

    def __init__(self, attend: DotProductAttention, cache: np.ndarray) -> None:
        super().__init__()
        self.attend, self.cache = attend, cache

    def construct(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        new, outputs, end = np.stack([k.asnumpy(), v.asnumpy()]), [], 0
        for span in batch.spans:  # in order, so a span finds the blocks that an earlier one filled
            start, end = end, end + len(span.tokens)
            positions = np.arange(span.start + len(span.tokens))
            slots = np.array(span.block_table)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            self.cache[:, :, slots[span.start :]] = new[:, :, start:end]
            outputs.append(self.attend(q[:, start:end], *map(tensor, self.cache[:, :, slots])))
        return ops.cat(outputs, 1)


class ReferenceModel:
    free_rows = 8

    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], blocks: int, state_slots: int = 0) -> None:
        self.network, self._vocab_size = CausalLM(spec), spec.vocab_size
        for layer in self.network.model.layers:
            cache = np.zeros((2, 1, blocks * BLOCK_SIZE, spec.kv_heads, spec.head_dim), np.float32)
            layer.self_attn.attend = CachedAttention(layer.self_attn.attend, cache)
        load_weights(self.network, spec, weights, trainable=False)
        make_eager(self.network)

    def forward(self, batch: Batch) -> np.ndarray:
        with ONE_PASS_AT_A_TIME:
            return self._logits(batch)

    def _logits(self, batch: Batch) -> np.ndarray:
        decoder = self.network.model
        cos, sin = decoder.rotary_emb(Tensor(batch.positions[None]))
        x = decoder.run_layers(Tensor(batch.tokens[None]), (cos, sin, batch))
        if not len(batch.logit_rows):
            return np.empty((0, self._vocab_size), np.float32)
        return self.network.lm_head(decoder.norm(x[0, batch.logit_rows.tolist()])).asnumpy().copy()
