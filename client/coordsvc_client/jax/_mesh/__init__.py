"""Direct connections between workers, and what travels over them."""
