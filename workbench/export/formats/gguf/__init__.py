"""GGUF for llama.cpp, and the Modelfile for Ollama."""
