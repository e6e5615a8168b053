"""Makes the one model that a user ships."""
