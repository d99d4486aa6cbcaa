import pytest

from tests.backends.ascend.checkpoints import write_family
from tests.commands import refusal


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"n_routed_experts": 10**9}, "n_routed_experts"),
        ({"num_nextn_predict_layers": 10**9}, "num_nextn_predict_layers is 1000000000"),
    ],
)
def test_a_model_past_the_limits_is_refused(tmp_path, changes, cause):
    model = write_family(tmp_path, "deepseek_v3", **changes)
    assert cause in refusal("check", "--pretrained_model_dir", model, "--device_target=Ascend", "--predict_data=Hi")
