"""The formats of the Hugging Face hub, read and written without PyTorch or `transformers`."""
