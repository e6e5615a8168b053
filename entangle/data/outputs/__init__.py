"""Reads the outputs of models that were trained elsewhere."""
