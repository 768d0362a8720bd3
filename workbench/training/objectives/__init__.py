"""What training minimizes. Each objective is one file."""
