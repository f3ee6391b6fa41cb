"""Steering a run and writing its folder."""
