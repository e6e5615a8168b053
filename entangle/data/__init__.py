"""Readers of users' data. `sources.reader_for` picks one."""
