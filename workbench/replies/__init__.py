"""What a model wrote: decoded, parsed into a message, and checked against an answer."""
