"""Run the job in a YAML file: `python run_infer.py --config FILE [--key value ...]`, the same as `mindlaunch run`."""

import sys

from launcher.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
