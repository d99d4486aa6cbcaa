"""The HTTP server: its speed beside llama-server, and a soak test."""
