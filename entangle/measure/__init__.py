"""From evidence to figures, and from figures to one assessment."""
