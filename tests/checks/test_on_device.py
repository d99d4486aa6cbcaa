from launcher import LLM, load_config
from launcher.checks import on_device as self_test
from tests.models import write_model, write_tokenizer


def job(folder):
    keys = {"device_target": "CPU", "cpu.threads": 1, "model.model_config.compute_dtype": "float32"}
    return load_config(None, keys | {"pretrained_model_dir": folder})


def test_a_sound_device_passes(tiny_model):
    comparison = self_test.compare_with_reference(job(tiny_model))
    assert comparison.agrees
    assert "96 of 96 tokens" in str(comparison)
    assert "PASS" in str(comparison)


def test_a_device_that_misreads_rope_theta_fails(tiny_model, tmp_path, monkeypatch):
    misread = write_model(write_tokenizer(tmp_path), rope_theta=1e6)
    monkeypatch.setattr(self_test, "LLM", lambda config: LLM(job(misread)))
    monkeypatch.setattr(self_test, "_in_another_process", lambda compare: compare())
    comparison = self_test.compare_with_reference(job(tiny_model))
    assert not comparison.agrees
    assert "FAIL" in str(comparison)


def test_the_reference_follows_the_jobs_rope_theta(tiny_model, tmp_path, monkeypatch):
    changed = write_model(write_tokenizer(tmp_path), rope_theta=1e6)
    monkeypatch.setattr(self_test, "LLM", lambda config: LLM(job(changed)))
    monkeypatch.setattr(self_test, "_in_another_process", lambda compare: compare())
    assert self_test.compare_with_reference(job(tiny_model).override({"model.model_config.rope_theta": 1e6})).agrees
