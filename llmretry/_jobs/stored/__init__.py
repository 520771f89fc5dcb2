"""What a job keeps on disk: the journal, and the output and the failures that show it."""
