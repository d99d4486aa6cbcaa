from unittest.mock import patch

import pytest

from launcher import InputError, backends, load_config
from launcher.checks import on_device
from launcher.engine.batch import Batch
from launcher.errors import JobError
from tests.backends.ascend.checkpoints import write_family
from tests.engine.toy import score
from tests.models import ROOT, write_model

KINDS = ["prefill", "chunked prefill", "decode", "mixed"]
ON_KERNELS = {"device_target": "CPU", "cpu.threads": 1, "model.model_config.compute_dtype": "float32"}


def job(folder, **keys):
    return load_config(None, {"pretrained_model_dir": folder, "model.model_config.seq_length": 100} | ON_KERNELS | keys)


def load(folder):
    return backends.get_device("CPU").load(job(folder), 300)


def failed(report):
    return [kind for kind, (passed, _) in report.rows.items() if not passed]


@pytest.fixture
def check_with(monkeypatch):
    """Runs the check in this process, with the given backend as the device and our quicker kernels as the reference."""
    monkeypatch.setattr(on_device, "_in_another_process", lambda call: call())
    monkeypatch.setattr(on_device, "REFERENCE_KEYS", ON_KERNELS)
    monkeypatch.setattr(on_device, "NEW_TOKENS", 6)
    monkeypatch.setattr(on_device, "PREFIX_TOKENS", 40)

    def check(backend, config):
        monkeypatch.setattr(backends, "load_backend", lambda *_: backend)
        return on_device.compare_with_reference(config)

    return check


def test_a_sound_device_passes_with_a_report_that_names_no_file(tiny_model):
    report = on_device.compare_with_reference(job(tiny_model))
    assert report.agrees and list(report.rows) == KINDS
    assert "mindspore 2." in str(report) and "qwen3, 2 layers" in str(report) and str(tiny_model) not in str(report)
    assert str(report).endswith("PASS: the device agrees with the CPU reference")


def kind_of(batch):
    if not any(span.start for span in batch.spans):
        return "prefill"
    single = {len(span.tokens) == 1 for span in batch.spans}
    return "mixed" if len(single) == 2 else "decode" if True in single else "chunked prefill"


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_one_kind_of_step_fails_that_line(tiny_model, check_with, kind):
    backend = backends.get_device("CPU").load(job(tiny_model, **{"cpu.speculation": False}), 300)
    forward = backend.model.forward

    def faulty(batch: Batch):
        return forward(batch)[:, ::-1].copy() if kind_of(batch) == kind else forward(batch)

    backend.model.forward = faulty
    report = check_with(backend, job(tiny_model))
    assert kind in failed(report)
    assert ("prefill" in failed(report)) == (kind == "prefill")
    assert str(report).endswith("FAIL: the device differs from the CPU reference")


def test_the_reference_follows_the_jobs_rope_theta(tiny_model, tmp_path, check_with):
    changed = write_model(tmp_path, rope_theta=1e6)
    assert not check_with(load(changed), job(tiny_model)).agrees
    assert check_with(load(changed), job(tiny_model, **{"model.model_config.rope_theta": 1e6})).agrees


def test_a_crash_is_part_of_the_report(tiny_model, check_with):
    backend = load(tiny_model)
    with patch.object(backend, "step", side_effect=JobError("no kernel for PagedAttention")):
        assert "inference       FAIL  no kernel for PagedAttention" in str(check_with(backend, job(tiny_model)))


@pytest.mark.parametrize(("error", "change", "passes"), [(0, -0.2, True), (0.3, -0.2, False), (0, 0, False)])
def test_the_eight_card_example_takes_a_training_step_on_one(
    tiny_model, check_with, monkeypatch, error, change, passes
):
    def trial_step(config, samples, work):
        assert config.mode.trains and config.to_dict()["use_parallel"] is False
        logprobs = [logprob for each in score(load(tiny_model), samples) for logprob in each]
        loss = error - sum(logprobs) / len(logprobs)
        return [loss, loss + change]

    monkeypatch.setattr(backends, "trial_step", trial_step)
    config = load_config(ROOT / "configs/qwen3/finetune_qwen3_ascend.yaml", {"pretrained_model_dir": tiny_model})
    assert failed(check_with(load(tiny_model), config)) == ([] if passes else ["training"])


def test_a_family_with_no_reference_is_refused(tmp_path):
    with pytest.raises(InputError, match="there is no reference"):
        on_device.compare_with_reference(job(write_family(tmp_path, "deepseek_v3")))
