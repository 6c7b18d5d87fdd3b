"""What the sections run in other processes."""
