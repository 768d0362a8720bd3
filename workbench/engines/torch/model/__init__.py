"""Loading transformers' model, quantizing it and attaching the adapter."""
