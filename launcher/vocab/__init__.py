"""A model's vocabulary files, and encoding text with them."""

import os

# MindSpore needs this and sets it, but too late if a SentencePiece file has been read: protobuf looks only once.
os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")
