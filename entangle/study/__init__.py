"""From a config to arms, stored work and results."""
