"""Loading mlx-lm's model, quantizing it and attaching the adapter."""
