"""Atari and Gymnasium environments behind one small interface."""
