"""LoRA training in this process: the loop, its schedules, the loss, and the files that it writes."""
