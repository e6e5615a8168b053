"""From a config to a frozen graph of stages. Planning trains nothing."""
