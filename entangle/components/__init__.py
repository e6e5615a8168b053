"""What defenses, scores and attacks have in common: they are values that carry their settings."""
