"""mindlaunch beside llama.cpp, OpenVINO and transformers. Run `python -m benchmarks.inference --help`."""
