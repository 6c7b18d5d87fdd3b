"""Records what clients asked and were told, and checks that against the guarantees."""
