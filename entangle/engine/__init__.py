"""How models are trained and run: the training loop, the graph of stages, and the devices."""
