"""Reads the data to audit: tables, images, arrays, texts and saved model outputs.

`sources.reader_for` picks the reader for a path. The formats are in docs/reference/data.md.
"""
