"""Environments, the epsilon-greedy policy, and cutting experience into segments."""
