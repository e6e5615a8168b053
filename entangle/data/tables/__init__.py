"""Reads tables: delimited text, Excel, JSON, ARFF and Parquet."""

from entangle.data.tables.reader import read_table

__all__ = ["read_table"]
