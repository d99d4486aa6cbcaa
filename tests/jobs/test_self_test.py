from launcher import LLM, load_config
from launcher.jobs import self_test
from tests.models import write_model, write_tokenizer


def job(folder):
    return load_config(None, {"pretrained_model_dir": folder, "device_target": "CPU", "cpu.kernels": "mindspore"})


def test_a_sound_device_passes(tiny_model):
    comparison = self_test.compare_with_reference(job(tiny_model))
    assert comparison.agrees
    assert "96 of 96 tokens" in str(comparison)
    assert "PASS" in str(comparison)


def test_a_device_that_misreads_rope_theta_fails(tiny_model, tmp_path, monkeypatch):
    misread = write_model(write_tokenizer(tmp_path), rope_theta=1e6)
    monkeypatch.setattr(self_test, "LLM", lambda config: LLM(job(misread)))
    comparison = self_test.compare_with_reference(job(tiny_model))
    assert not comparison.agrees
    assert "FAIL" in str(comparison)
