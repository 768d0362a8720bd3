"""Loading an export with its real consumers, and comparing it with the trained model."""
