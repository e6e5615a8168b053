"""Reads other people's checkpoints."""
