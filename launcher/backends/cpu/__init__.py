"""The decoder as MindSpore Cells, and the two operator sets that do its arithmetic."""
