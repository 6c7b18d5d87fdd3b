"""The trainers of the goodput section."""
