"""The config: its fields, its arms, and the checks on both."""
