"""MindFormers' Qwen3 training networks, extended to Llama, Mistral and Qwen2, and to any rope scaling.

`mindlaunch export mindformers` copies this file for run_mindformer.py, so it imports nothing of mindlaunch.
It reads two keys of config.json that MindFormers' own classes do not:

    qk_layernorm      whether queries and keys are normalized
    rope_table        {inv_freq: a frequency for each pair of dimensions, gain: YaRN's factor on cos and sin}
"""

from typing import Any

from mindformers.checkpoint.converter.template import register_hf_weight_template
from mindformers.models.qwen3.modeling_qwen3_train import TrainingQwen3ForCausalLM
from mindformers.models.qwen3_moe.modeling_qwen3_moe_train import TrainingQwen3MoeForCausalLM
from mindformers.parallel_core.training_graph.base_models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from mindformers.parallel_core.training_graph.base_models.gpt.gpt_model import GPTModel
from mindformers.parallel_core.utils.spec_utils import ModuleSpec
from mindformers.tools.register import MindFormerModuleType, MindFormerRegister
from mindspore import Tensor, float32


@MindFormerRegister.register(MindFormerModuleType.MODELS, legacy=False)
class DenseForCausalLM(TrainingQwen3ForCausalLM):
    @register_hf_weight_template
    def __init__(self, config: Any) -> None:
        super(TrainingQwen3ForCausalLM, self).__init__(config, auto_prefix=False)
        self.model = _decoder(self, config)


@MindFormerRegister.register(MindFormerModuleType.MODELS, legacy=False)
class MoeForCausalLM(TrainingQwen3MoeForCausalLM):
    @register_hf_weight_template
    def __init__(self, config: Any) -> None:
        super(TrainingQwen3MoeForCausalLM, self).__init__(config, auto_prefix=False)
        self.model = _decoder(self, config)


def _decoder(network: Any, config: Any) -> GPTModel:
    rope = vars(config).pop("rope_table")  # MindFormers refuses a key that it does not know
    keys = network.convert_to_transformer_config(config)
    layer = get_gpt_layer_local_spec(
        num_experts=keys.num_moe_experts,
        moe_grouped_gemm=keys.moe_grouped_gemm,
        qk_layernorm=True,
        use_contiguous_weight_layout_attention=keys.use_contiguous_weight_layout_attention,
        use_interleaved_weight_layout_mlp=keys.use_interleaved_weight_layout_mlp,
    )
    attention = layer.submodules.self_attention.submodules
    if not keys.qk_layernorm:  # qk_layernorm=False gives identity Cells, which fail to shard on several cards
        attention.q_layernorm = attention.k_layernorm = None
    # The gain multiplies queries and keys alike, so its square can scale their product. MindFormers' own `mscale`
    # cannot serve, since it multiplies the angles.
    scale = rope["gain"] ** 2 * keys.kv_channels**-0.5
    attention.core_attention = ModuleSpec(attention.core_attention, params={"softmax_scale": scale})
    decoder = GPTModel(
        config=keys,
        transformer_layer_spec=layer,
        vocab_size=keys.vocab_size,
        max_sequence_length=keys.max_position_embeddings,
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        post_process=keys.post_process,
    )
    decoder.rotary_pos_emb.inv_freq = Tensor(rope["inv_freq"], float32)
    return decoder
