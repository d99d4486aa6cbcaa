"""`mindlaunch serve`."""

from argparse import ArgumentParser

from launcher.cli.options import add_model, config_from
from launcher.cli.run import run_job


def add_arguments(parser: ArgumentParser) -> None:
    add_model(
        parser,
        "mindlaunch serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000",
        "mindlaunch serve ./Qwen3-0.6B --quantization int8",
        "mindlaunch serve ./Qwen3-0.6B --host 0.0.0.0 --api-key '${oc.env:MINDLAUNCH_API_KEY}'",
        server=True,
    )
    parser.set_defaults(handler=lambda args: run_job(config_from(args, "serve")))
