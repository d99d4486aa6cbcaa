"""From the command to SmolLM2's first token, beside a transformers script.

python -m benchmarks.inference.first_token
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.inference.prepare import WORK, python_with
from launcher.checkpoint.folder import find_folder
from tests.models import ROOT, SMOLLM2

STOCK = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:]), flush=True)
"""


def seconds_to_output(command, **variables):
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        assert process.stdout.read(1), command
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


model = find_folder(SMOLLM2, weights=True)
ours = [sys.executable, "run_infer.py", "--config", "configs/smollm2/predict_smollm2.yaml", "--load_checkpoint", model]
stock = [python_with("torch", WORK), "-c", STOCK, model]
with tempfile.TemporaryDirectory() as cache:
    print(f"mindlaunch, compiling its kernels: {seconds_to_output(ours, NUMBA_CACHE_DIR=cache):.1f} s")
    rounds = [(seconds_to_output(ours, NUMBA_CACHE_DIR=cache), seconds_to_output(stock)) for _ in range(3)]
for name, seconds in zip(("mindlaunch", "transformers"), zip(*rounds, strict=True), strict=True):
    print(f"{name}: {median(seconds):.1f} s")
