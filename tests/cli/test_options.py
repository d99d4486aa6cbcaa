import pytest

from launcher import InputError
from launcher.cli.options import Parser, add_config, config_from


def config(*argv):
    parser = Parser("mindlaunch")
    command = parser.add_subparsers().add_parser("submit")
    command.add_argument("--dry-run", action="store_true")
    add_config(command)
    return config_from(parser.parse_args(["submit", *map(str, argv)]))


@pytest.mark.parametrize(
    "argv",
    [
        ["--cpu.threads", "3", "--use_fast", "False"],
        ["--cpu.threads=3", "--dry-run", "--use_fast=false"],
        ["--options", "cpu.threads=3", "use_fast=False", "--dry-run"],
        ["--cpu", "{threads: 3}", "--use_fast", "True", "--use_fast", "no"],
    ],
)
def test_every_spelling_of_an_override(argv):
    assert config(*argv).to_dict() == {"cpu": {"threads": 3}, "use_fast": False}


def test_overrides_win_over_files_wherever_they_stand(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nuse_fast: False")
    (tmp_path / "b.yaml").write_text("seed: 2\nuse_fast: True")
    result = config("--seed", 3, "--config", tmp_path / "a.yaml", f"--config={tmp_path / 'b.yaml'}")
    assert (result.seed, result.use_fast) == (3, True)


def test_the_short_forms_of_run_mindformer():
    argv = ["--device_target", "CPU", "--device_id", 1, "--mode", 0, "--epochs", 2, "--batch_size", 4]
    assert config(*argv, "--gradient_accumulation_steps", 8, "--sink_mode", "False").to_dict() == {
        "context": {"device_target": "CPU", "device_id": 1, "mode": 0},
        "runner_config": {"epochs": 2, "batch_size": 4, "gradient_accumulation_steps": 8, "sink_mode": False},
    }


PROMPTS = ["123", "yes", "null", "[a]", "{a}", "a: b", "${x}", "a=b", "a,b", "'a' #b", r"a\nb", " "]
PROMPTS += ["-x", "-h", "--", "--x y"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_prompt_stays_text_whatever_it_looks_like(prompt):
    for argv in (["--predict_data", prompt], [f"--predict_data={prompt}"], ["--options", f"predict_data={prompt}"]):
        result = config(*argv, "--system_prompt", prompt)
        assert (result.predict_data, result.system_prompt) == (prompt, prompt)


def test_several_words_are_several_prompts():
    assert config("--predict_data", "one", "2", "--seed", 1).predict_data == ("one", "2")


@pytest.mark.parametrize("words", [["[1, 2]"], ["1,2"], ["(1,2)"], ["1", "2"]])
def test_lists(words):
    assert config("--generation_config.eos_token_id", *words).generation_config.eos_token_id == (1, 2)


@pytest.mark.parametrize("text", ["007", "[draft]", "a,b", "a #b", "no"])
def test_a_path_stays_text(text):
    assert config("--output_dir", text).output_dir == text


@pytest.mark.parametrize("text", ["10", ", ", "}", "{", "no", "[/INST]", "[", "[END] "])
def test_a_stop_string_stays_text(text):
    assert config("--generation_config.stop_strings", text).generation_config.stop_strings == (text,)


@pytest.mark.parametrize(("text", "stops"), [("[a, b]", ("a", "b")), (r'["\n"]', ("\n",)), ("[]", ())])
def test_stop_strings_in_brackets_are_a_list_with_a_comma_or_quotes(text, stops):
    assert config("--generation_config.stop_strings", text).generation_config.stop_strings == stops


def test_items_of_a_list_take_an_index():
    handler = "--train_dataset.data_loader.handler.0"
    result = config(f"{handler}.type", "ChatDataHandler", f"{handler}.seq_length", 512)
    assert result.train_dataset.data_loader.handler[0].seq_length == 512


def test_a_switch_needs_no_value():
    assert config("--overwrite", "--seed", 1).overwrite


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], "no config is given"),
        (["job.yaml"], "--config job.yaml"),
        (["--config"], "expected one argument"),
        (["--confg", "job.yaml"], "did you mean --config"),
        (["--dry_run"], "did you mean --dry-run"),
        (["--predict_data", "--seed", "1"], "--predict_data: has no value"),
        (["--system_prompt", "be", "brief"], "put quotes around"),
        (["--options", "seed"], "expected KEY=VALUE"),
        (["--predict-data", "hi"], "did you mean predict_data"),
        (["--generation_config.eos_token_id", "[1,"], "not valid YAML"),
        (["--generation_config.repetition_penalty", "1e-300"], "greater than or equal to 0.001"),
        (["--generation_config.presence_penalty", "-1e300"], "greater than or equal to -1000"),
        (["--cpu.kv_cache_gb", "1e300"], "less than or equal to"),
        (["--num_samples", "5"], "num_samples: not supported"),
        (["--modal_type", "image", "text"], "modal_type: not supported"),
        (["--base_config", "a.yaml"], "give --config again"),
        (["--" + "a." * 5000 + "a", "1"], "nested more than"),
    ],
)
def test_mistakes(argv, expected):
    with pytest.raises(InputError, match=expected):
        config(*argv)
