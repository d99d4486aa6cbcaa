"""The real Trainer, up to the compilation of its graph, which a CPU cannot finish."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer

from launcher import load_config
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.weights import Weights
from launcher.export.mindformers import export_mindformers
from launcher.models.spec import ModelSpec
from launcher.vocab.library import import_mindformers
from tests.backends.ascend.cardless import needs_mindformers, without_a_card
from tests.backends.ascend.checkpoints import all_values, write_family
from tests.models import ROOT, write_model, write_tokenizer

pytestmark = needs_mindformers

EXAMPLE = ROOT / "configs/qwen3/finetune_qwen3_ascend.yaml"
ROWS = [("Hello", "world"), ("the user asks", "the assistant answers"), ("as the", "system says"), ("and", "Hello")]
WIDTH, SHORT, PAD = 2048, 80, 2
SEQ_LENGTH = "train_dataset.data_loader.handler.0.seq_length"
FUSED_LORA = {"pet_type": "lora", "target_modules": "linear_qkv", "freeze_include": ["*"], "freeze_exclude": ["*lora*"]}


def small_job(folder, **changes):
    """The shipped example, on the tiny model and one card."""
    (folder / "train.jsonl").write_text("".join(json.dumps({"instruction": q, "output": a}) + "\n" for q, a in ROWS))
    keys = {
        "pretrained_model_dir": folder / "model",
        "output_dir": folder / "out",
        "train_dataset.data_loader.data_files": folder / "train.jsonl",
        "train_dataset.data_loader.shuffle": False,
        "train_dataset.data_loader.compressed_eod_mask_length": 3,
        SEQ_LENGTH: WIDTH,
        "runner_config.gradient_accumulation_steps": 2,
        "cluster.workers_per_node": 1,
        "parallel_config": {"model_parallel": 1, "use_seq_parallel": False},
        "parallel.enable_parallel_optimizer": False,
    }
    return load_config(EXAMPLE, keys | changes)


def watch_training(compiles, then=lambda *_: None):
    """Take the place of the training loop, and note what it was given."""
    import mindspore
    from mindformers.utils.parameter_register import parameter_register

    loop, runs = mindspore.Model.train, []

    def train(model, epochs, dataset, callbacks, **settings):
        network = model.train_network.network
        core = next(cell for _, cell in network.cells_and_names() if hasattr(cell, "preprocess_labels_and_masks"))
        run = {
            "batches": [] if settings["initial_epoch"] else list(dataset.create_dict_iterator(1, output_numpy=True)),
            "parameters": {p.name: p.asnumpy().astype(np.float32) for p in network.get_parameters()},
            "trained": [parameter.name for parameter in network.trainable_params()],
            "model": {key: getattr(core.config, key) for key in MODEL_KEYS},
            "callbacks": [type(callback).__name__ for callback in callbacks],
            "first step": settings["initial_epoch"],
        }
        runs.append(run)
        if len(runs) <= compiles:
            try:
                loop(model, epochs, dataset, callbacks=callbacks, **settings)
            except Exception as error:
                run["stopped by"] = str(error)
        parameter_register._params.clear()  # MindFormers expects one Trainer in a process
        then(model.train_network, callbacks, run)

    mindspore.Model.train = train
    return runs


MODEL_KEYS = ("seq_length", "use_eod_attn_mask_compression", "pad_token_id", "hidden_dropout", "rotary_base")


def pretend_to_learn(wrapper, callbacks, run):
    """Give B some values, and have MindFormers save a checkpoint as after a first step."""
    from mindspore import Tensor

    for parameter in wrapper.network.trainable_params():
        if "lora_B" in parameter.name and not parameter.asnumpy().any():
            parameter.set_data(Tensor(np.random.default_rng(0).standard_normal(parameter.shape, np.float32)))
    run["learnt"] = {parameter.name: parameter.asnumpy().copy() for parameter in wrapper.network.trainable_params()}
    state = SimpleNamespace(cur_step_num=1, cur_epoch_num=1, network=wrapper, net_outputs=(0.0, False, 1.0))
    monitor = next(callback for callback in callbacks if type(callback).__name__ == "CheckpointMonitor")
    monitor.on_train_end(SimpleNamespace(original_args=lambda: state))


def train_twice_with_lora():
    from launcher.modes import finetune

    def learn_until_killed(*arguments):
        pretend_to_learn(*arguments)
        if len(runs) == 1:
            raise KeyboardInterrupt

    os.environ["LOG_MF_PATH"] = "out/ascend/log"
    import_mindformers()
    runs = watch_training(compiles=1, then=learn_until_killed)
    lora = {"rank": 4, "alpha": 6, "target_modules": ["o_proj", "down_proj"]}
    config = small_job(Path.cwd(), lora=lora, **{"runner_config.stop_step": 2})
    with pytest.raises(KeyboardInterrupt):
        finetune.run(config)
    finetune.run(config)
    return runs


def run_as_mindformers_does(files):
    """The calls of run_mindformer.py, which its wheel does not carry."""
    from mindformers import MindFormerConfig, Trainer, build_context
    from mindformers.utils.file_utils import set_output_path

    runs = watch_training(compiles=1)
    for file in files:
        config = MindFormerConfig(str(file))
        set_output_path(config.output_dir)
        build_context(config)
        Trainer(config).train()
    return runs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    rope = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    write_model(write_tokenizer(folder / "model"), shards=2, layer_types=["full_attention"] * 2, **rope)
    return folder


@pytest.fixture(scope="module")
def trainings(folder, tmp_path_factory):
    """Ours and the exported ones. Each process takes seconds, so they run side by side."""
    files = export_jobs(folder)
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(without_a_card, train_twice_with_lora, folder)
        runs, _ = without_a_card(run_as_mindformers_does, tmp_path_factory.mktemp("theirs"), files=[*files.values()])
    return ours.result(), dict(zip(files, runs, strict=True))


@pytest.fixture
def ours(trainings):
    return trainings[0]


@pytest.fixture
def exported(trainings):
    return trainings[1]


def export_jobs(folder):
    loader = "train_dataset.data_loader"
    jobs = {
        "packed": {},
        "short": {SEQ_LENGTH: SHORT, "model.model_config.pet_config": FUSED_LORA},
        "unpacked": {
            f"{loader}.handler": [{"type": "AlpacaInstructDataHandler", "seq_length": SHORT, "padding": False}]
        },
        "qwen3_moe": {"pretrained_model_dir": write_tokenizer(write_family(folder / "moe", "qwen3_moe"))},
        "from scratch": {"pretrained_model_dir": folder / "deepseek", "run_mode": "train", SEQ_LENGTH: SHORT},
    }
    (write_tokenizer(write_family(folder / "deepseek", "deepseek_v3")) / "model.safetensors").unlink()
    for name, changes in jobs.items():
        export_mindformers(small_job(folder, output_dir=folder / "theirs", **changes), folder / name)
    return {name: folder / name / "mindformers.yaml" for name in jobs}


@pytest.fixture(scope="module")
def samples(folder):
    """Each row's ids and next-token labels, from the tokenizer alone."""
    tokenizer, samples = Tokenizer.from_file(str(folder / "model/tokenizer.json")), []
    for question, answer in ROWS:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
        reply = tokenizer.encode(f"{answer}<|im_end|>").ids
        samples.append((prompt + reply, [-100] * (len(prompt) - 1) + reply + [-100]))
    return samples


def assert_packed(run, samples):
    """The graph sees a batch as one sequence, cut at actual_seq_len."""
    (batch,) = run["batches"]
    assert list(batch) == ["input_ids", "labels", "loss_mask", "position_ids", "actual_seq_len"]
    assert batch["input_ids"].shape == (2, WIDTH)
    cuts = np.unique(batch["actual_seq_len"])
    assert cuts[-1] == 2 * WIDTH
    pieces = zip(*(np.split(batch[name].ravel(), cuts[:-1]) for name in list(batch)[:4]), strict=True)
    taught = []
    for ids, labels, mask, positions in pieces:
        assert mask.tolist() == (labels != -100).tolist()
        assert positions.tolist() == list(range(len(ids)))
        if mask.any():
            taught.append((ids.tolist(), labels.tolist()))
        else:
            assert set(ids) == {PAD}
    assert sorted(taught) == sorted(samples)
    assert run["model"] == dict(zip(MODEL_KEYS, (WIDTH, True, -1, 0, 1e6), strict=True))


def assert_reached_compilation(run):
    assert "SetOperatorInfo" in run["stopped by"]  # the graph is built, and a CPU has no kernel for an operator of it


def test_the_trainer_gets_packed_samples_apart_and_shifted_once(ours, samples):
    (run, _), process = ours
    assert_packed(run, samples)
    assert_reached_compilation(run)
    assert "TrainCallBack" in run["callbacks"]
    assert process.stdout == ""


def test_the_exported_yaml_trains_on_the_same_batch(exported, samples):
    assert_packed(exported["packed"], samples)
    assert_reached_compilation(exported["packed"])


def test_short_rows_get_a_dense_mask_that_keeps_samples_apart(exported):
    (batch,) = exported["short"]["batches"]
    for positions, (hidden,) in zip(batch["position_ids"], batch["attention_mask"], strict=True):
        for place, position in enumerate(positions):
            assert np.flatnonzero(hidden[place] == 0).tolist() == list(range(place - position, place + 1))


def test_unpacked_rows_are_padded_on_the_right(exported, samples):
    batches = exported["unpacked"]["batches"]
    rows = [row for batch in batches for row in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)]
    assert rows == [(ids + [PAD] * (SHORT - len(ids)), labels + [-100] * (SHORT - len(ids))) for ids, labels in samples]
    assert {column.dtype for column in batches[0].values()} == {np.dtype(np.int32)}


@pytest.mark.parametrize(("job", "model"), [("packed", "model"), ("qwen3_moe", "moe")])
def test_training_starts_from_the_checkpoint(exported, folder, job, model):
    run, saved = exported[job], Weights(folder / model)
    loaded = [run["parameters"][name] for name in run["trained"]]
    assert np.array_equal(all_values(loaded), all_values(saved.values()))


def test_train_starts_from_random_numbers_where_there_are_no_weights(exported):
    run = exported["from scratch"]
    assert run["parameters"]["decoder.layers.0.self_attention.linear_kv_up_proj.weight"].std() == pytest.approx(
        0.02, 0.1
    )
    assert len(run["batches"]) == 1


def test_lora_trains_its_projections_and_nothing_else(ours):
    (run, _), _ = ours
    assert {tuple(name.split(".")[-3:-1]) for name in run["trained"]} == {
        (matrix, half) for matrix in ("linear_proj", "linear_fc2") for half in ("lora_A", "lora_B")
    }


def test_pet_config_adapts_a_fused_matrix(exported):
    assert {name.split(".")[-3] for name in exported["short"]["trained"]} == {"linear_qkv"}


def test_the_adapter_changes_each_row_as_mindformers_does(ours, folder):
    (run, _), _ = ours
    weights, adapter = Weights(folder / "model"), Adapter.read(folder / "out/adapter", ModelSpec.read(folder / "model"))
    merged_row = {}  # a random row is its own name, wherever MindFormers put it
    for name in (f"{projection}.weight" for projection in adapter.pairs):
        merged_row |= zip(map(bytes, weights[name].astype(np.float32)), adapter.merge(name, weights[name]), strict=True)
    for name in [name for name in run["trained"] if "lora_A" in name]:
        base = run["parameters"][name.replace("lora_A.", "")]
        theirs = base + 6 / 4 * run["learnt"][name.replace("lora_A", "lora_B")] @ run["learnt"][name]
        assert np.allclose([merged_row[bytes(row)] for row in base], theirs, atol=1e-6)
    assert len(adapter.pairs) == 2 * 2


def test_the_same_job_resumes_from_its_checkpoint(ours):
    (first, second), _ = ours
    assert (first["first step"], second["first step"]) == (0, 1)
    for name, value in (first["parameters"] | first["learnt"]).items():
        assert np.array_equal(second["parameters"][name], value)
