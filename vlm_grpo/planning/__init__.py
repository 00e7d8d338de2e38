"""What a run will need in memory, disk space and time, worked out with no weights and no GPU."""
