"""What a job keeps on disk: its record, its locks, its journal, and the way its outputs get into place."""
