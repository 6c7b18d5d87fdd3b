"""A job: its clients, their calls, its keys and its reports."""
