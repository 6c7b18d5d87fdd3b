"""What is stored, and how a coordinator is rebuilt from it."""
