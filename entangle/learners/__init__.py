"""The models that win on tables, and the step that calibrates them."""
