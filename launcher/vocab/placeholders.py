"""A token that stands for an image, and so needs no row in the embedding."""

from launcher.vocab.encoder import Encoder

IMAGE_PLACEHOLDER = "<image_soft_token>"


def text_vocab_size(encoder: Encoder, rows: int | None) -> int:
    """The tokenizer's size, less a placeholder just past the embedding's last row, as in Gemma 3 1B."""
    last = encoder.size - 1
    return last if last == rows and encoder.added.get(last) == IMAGE_PLACEHOLDER else encoder.size
