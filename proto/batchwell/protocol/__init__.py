"""What the server and its trainers agree on. Internal: nothing here is public interface."""
