"""What a job keeps on disk: its record, its locks and its journal."""
