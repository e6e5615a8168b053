"""Shadow-model audits: who trains on what, the fleet of models, and what the attacks find."""
