"""The decoder as MindSpore Cells on MindSpore's own operators. Backends make it fast by swapping some of its Cells."""
