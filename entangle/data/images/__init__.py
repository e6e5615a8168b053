"""Reads images: class folders, archives and IDX files."""
