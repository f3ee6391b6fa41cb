"""Where roles run: as Ray actors, or taking turns in one process."""
