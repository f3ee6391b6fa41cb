"""The learner: batch feed, update step, target sync, weight publishing and checkpoints."""
