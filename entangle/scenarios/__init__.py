"""Studies beside the main one: federated and continual learning, and the paper's claims."""
