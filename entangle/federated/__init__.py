"""Federated learning, simulated: clients, their averaging, and the server as an attacker."""
