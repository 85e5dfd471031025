"""What a run keeps on disk, and opening it again."""
