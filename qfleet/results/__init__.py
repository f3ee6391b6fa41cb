"""What a user takes away from a run: a report, a video and an exported model."""
