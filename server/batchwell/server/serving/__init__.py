"""The running server: its calls, and what they need."""
