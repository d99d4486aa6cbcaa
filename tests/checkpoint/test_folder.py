import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from launcher import InputError, load_config
from launcher.checkpoint.folder import find_folder, model_folder, weights_path
from tests.models import ROOT, SMOLLM2, write_model


def folders(**settings):
    config = load_config(None, {key: str(value) for key, value in settings.items()})
    return model_folder(config), weights_path(config)


def test_a_whole_checkpoint_folder_serves_for_everything(tiny_model):
    assert folders(pretrained_model_dir="Qwen/Qwen3-0.6B", load_checkpoint=tiny_model) == (tiny_model, tiny_model)


def test_a_local_model_folder_keeps_its_tokenizer_and_config(tiny_model, tmp_path):
    weights = write_model(tmp_path) / "model.safetensors"
    assert folders(pretrained_model_dir=tiny_model, load_checkpoint=tmp_path) == (tiny_model, tmp_path)
    assert folders(pretrained_model_dir=tiny_model, load_checkpoint=weights) == (tiny_model, weights)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "no model"), ("/no/such", "no folder"), ("~no-one/x", "no folder"), (__file__, "is a file")],
)
def test_what_is_no_folder(name, cause):
    with pytest.raises(InputError, match=f"pretrained_model_dir: .*{cause}"):
        find_folder(name)


@pytest.fixture
def refusing_hub():
    """Runs find_folder in a process whose hub answers 403. Gives what it printed, and how often it asked."""
    asked = []

    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(403)

    def find(name, **variables):
        code = f"from launcher.checkpoint.folder import find_folder; print(find_folder({name!r}, weights=True))"
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "none", "HF_HUB_OFFLINE": "0"}
        variables = os.environ | variables | hub
        done = subprocess.run([sys.executable, "-c", code], env=variables, cwd=ROOT, capture_output=True, text=True)
        return done.stdout + done.stderr, len(asked)

    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield find
        server.shutdown()


def test_a_refusal_mentions_local_folders_and_mirrors(refusing_hub):
    printed, _ = refusing_hub("some/model")
    assert "local model folder" in printed
    assert "HF_ENDPOINT" in printed


def test_a_downloaded_model_needs_no_hub(refusing_hub, smollm2):
    assert refusing_hub(SMOLLM2) == (f"{smollm2}\n", 0)


def test_a_model_that_another_tool_cached_works_without_the_hub(refusing_hub, smollm2, tmp_path):
    assert (
        refusing_hub(SMOLLM2, XDG_CACHE_HOME=str(tmp_path), HF_HUB_CACHE=str(smollm2.parents[2]))[0] == f"{smollm2}\n"
    )
