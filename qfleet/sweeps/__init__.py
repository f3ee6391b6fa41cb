"""Grids of runs: checked whole, packed onto the hardware, and resumed where they stood."""
