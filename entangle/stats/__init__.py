"""Estimates with intervals, and the curves and rates that they are taken of."""
