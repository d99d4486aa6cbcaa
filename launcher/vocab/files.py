"""What a failed download leaves in place of a tokenizer's file."""

from pathlib import Path

from launcher.errors import InputError
from launcher.files import DOWNLOAD_AGAIN, MAX_BYTES, refuse_lfs_pointer

COPY_TOKENIZER = "copy tokenizer.json and tokenizer_config.json from the model that this one was made from"


def check_file(path: Path) -> None:
    """Refuse a file that is missing, empty, too large or a Git LFS pointer, without reading all of it."""
    refuse_lfs_pointer(path)
    if not (size := path.stat().st_size):
        raise InputError("the file is empty", path, DOWNLOAD_AGAIN)
    if size > MAX_BYTES:
        raise InputError(f"larger than {MAX_BYTES:,} bytes", path, "check that this is the right file")
