"""Shows a history: its figures and its timeline."""
