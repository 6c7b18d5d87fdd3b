"""`train` for a member that is a group of processes."""
