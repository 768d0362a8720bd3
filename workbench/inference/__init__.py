"""Using a model: in a script, in the page's worker, or behind OpenAI's API."""
