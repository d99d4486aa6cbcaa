"""LoRA training of the decoder, under MindSpore's autodiff."""
