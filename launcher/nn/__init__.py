"""The decoder as MindSpore Cells on stock operators. Backends make it fast by swapping some of its Cells."""
