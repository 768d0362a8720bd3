"""One file for each foreign shape. Every file here is imported, and registers itself with `registry.rewrites`."""
