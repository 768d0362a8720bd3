"""One file for each agent. Every file here is imported, and its subclass of `log.Format` registers itself."""
