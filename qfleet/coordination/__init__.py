"""Steering a run and keeping its records."""
