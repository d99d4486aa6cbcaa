import pytest

from launcher import load_config
from launcher.config.sections.training import TARGETS
from launcher.errors import InputError


def test_mindformers_own_keys_are_accepted_and_named_as_unused():
    keys = {"runner_config.sink_size": 2, "optimizer.use_fused": True, "runner_wrapper.scale_sense": 1.0}
    assert sorted(load_config(None, keys | {"runner_wrapper.max_grad_norm": 2}).ascend_only()) == sorted(keys)


def test_target_modules_may_be_written_as_in_peft():
    assert load_config(None, {"lora.target_modules": "all-linear"}).lora.target_modules == TARGETS


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.weight_decy": 0.1}, "did you mean weight_decay?"),
        ({"lr_schedule.warmup_step": 3}, "did you mean warmup_steps?"),
        ({"lr_schedule": {"warmup_steps": 3, "warmup_ratio": 0.1}}, "each set the length of the warm-up"),
        ({"runner_wrapper.max_grad_nrom": 2}, "clipping is set by"),
        ({"lora.target_modules": ["q_prj"]}, "did you mean q_proj?"),
        ({"lora.r": 4}, "lora.rank"),
        ({"lora.lora_alpha": 4}, "here it is called lora.alpha"),
        ({"finetune.eval_steps": 5}, "no samples are held out"),
        ({"finetune.eval_split": 2.5}, "a fraction below 1, or a whole number"),
    ],
)
def test_a_wrong_key_or_value_comes_with_its_fix(overrides, message):
    with pytest.raises(InputError) as raised:
        load_config(None, overrides)
    assert message in str(raised.value)
