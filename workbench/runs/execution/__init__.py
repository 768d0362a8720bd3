"""What happens while a run trains, in this process or on several ranks."""
