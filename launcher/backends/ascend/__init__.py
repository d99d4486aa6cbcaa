"""Ascend cards, through MindFormers. Importing this package imports neither MindSpore nor MindFormers."""
