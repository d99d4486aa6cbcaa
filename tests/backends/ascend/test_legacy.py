"""A legacy model, through MindFormers' own `generate` and Cells."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.ascend.legacy.backend import next_batch
from launcher.engine.types import Request, Sampling
from launcher.vocab.library import import_mindformers
from tests.backends.ascend import jobs, operators
from tests.backends.ascend.cardless import needs_mindformers, without_a_card
from tests.models import write_model


def lengths_of_next_batch(lengths):
    return [lengths[index] for index in next_batch(lengths, batch_size=3, num_blocks=8, block_size=16)]


def test_similar_lengths_run_together():
    assert lengths_of_next_batch([10, 90, 12, 80, 9, 30]) == [10, 9, 12]


@given(st.lists(st.integers(1, 100), min_size=1))
def test_a_batch_starts_with_the_oldest_request_and_fits_the_cache(lengths):
    batch = lengths_of_next_batch(lengths)
    assert batch[0] == lengths[0]
    assert len(batch) <= 3
    assert sum((length + 15) // 16 for length in batch) <= 8


class Recorder(list):
    """Takes the place of the connections to the other ranks."""

    send = list.append

    def close(self):
        pass


def run_legacy_llama():
    from launcher.backends.ascend.legacy.generation import Generation, replay

    operators.install()
    import_mindformers()  # as a legacy tokenizer does, before the backend starts
    model = {"type": "LlamaConfig", "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_layers": 2}
    model |= {"num_heads": 4, "n_kv_heads": 2, "rms_norm_eps": 1e-6, "seq_length": 70, "num_blocks": 6}
    model |= dict.fromkeys(["param_init_type", "rotary_dtype", "softmax_compute_type"], "float32")
    keys = {"use_legacy": True, "model.arch.type": "LlamaForCausalLM", "load_ckpt_format": "safetensors"}
    backend = jobs.on_ascend("model", keys, **model)

    # A card keeps a graph for each phase, so MindFormers sets the phase's flags only once. Here there are no graphs.
    type(backend.network)._exec_add_flags = property(lambda _: True, lambda *_: None)

    turns, take_turn = [], Generation._take_turn

    def note_turn(generation, input_ids, logits):
        turns.append(logits.asnumpy().tolist())
        return take_turn(generation, input_ids, logits)

    Generation._take_turn, backend._followers = note_turn, Recorder()
    backend.submit(abandoned := Request([5, 6], Sampling(30)))
    backend.step()
    backend.cancel(abandoned)
    result = {"Ascend": jobs.answers(backend), "CPU": jobs.answers(jobs.on_cpu("model")), "rank 0": turns.copy()}
    backend.close()
    turns.clear()
    replay(backend.network, backend._followers)
    return result | {"follower": turns, "free blocks": len(backend.network.block_mgr.block_mem_pool.free_blocks)}


@needs_mindformers
def test_a_legacy_model_answers_as_the_cpu_does_and_a_follower_makes_the_same_passes(tmp_path):
    write_model(tmp_path / "model", model_type="llama", architectures=None, head_dim=None)
    result, process = without_a_card(run_legacy_llama, tmp_path)
    jobs.assert_same_answers(result["Ascend"], result["CPU"])
    assert len(result["rank 0"]) > 10
    assert result["follower"] == result["rank 0"]
    assert result["free blocks"] == 6
    jobs.assert_logs_are_under_output_dir(tmp_path, process)
