"""Reads texts, and turns them into tokens."""
