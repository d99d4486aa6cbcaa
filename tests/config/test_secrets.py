import pytest
import yaml

JOB = """
    serve: {api_key: hunter2}
    cluster:
      env: {HF_TOKEN: hunter2, WITH_DEFAULT: "${oc.env:UNSET,hunter2}", KEPT: "${oc.env:HOME}"}
      setup: [export KEY=hunter2]
    train_dataset: &data
      data_loader:
        token: hunter2
        handler:
          - {type: translate, file: mine.py, openai_api_key: hunter2, password: "${serve.api_key}"}
          - {type: TextDataHandler, eod_token: <end>}
    train_dataset_task: {dataset_config: *data}
    eval_dataset: {data_loader: {token: True}}
    generation_config: {json_schema: {properties: {password: {type: string}}}}
"""


def test_a_saved_config_names_its_secrets_and_holds_none(load):
    text = load(JOB).to_yaml()
    assert "hunter2" not in text
    assert all(key in text.splitlines()[0] for key in ("serve.api_key", "cluster.env.HF_TOKEN", "cluster.setup"))
    assert yaml.safe_load(text)["cluster"] == {"env": {"KEPT": "${oc.env:HOME}"}}
    saved = load(text)
    assert saved.train_dataset.data_loader.handler[1].eod_token == "<end>"
    assert saved.eval_dataset.data_loader.token is True
    assert saved.generation_config.json_schema == {"properties": {"password": {"type": "string"}}}


def test_secrets_are_saved_only_on_request(load):
    config = load(JOB)
    assert load(config.to_yaml(secrets=True)) == config


@pytest.mark.parametrize(
    "text",
    [
        "cluster: {env: HF_TOKEN=hunter2}",
        "cluster: {env: [HF_TOKEN=hunter2]}",
        "serve: [api_key: hunter2]",
        "serve: {api_key: [hunter2]}",
        "serve: {api_key: '${hunter2}'}",
        "serve: {apikey: hunter2}",
    ],
)
def test_no_message_repeats_a_secret(refusal, text):
    assert "hunter2" not in refusal(text)
