"""Who holds the memory: what history records, and the source lines that it is charged to."""
