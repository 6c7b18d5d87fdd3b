"""A group's processes among themselves: how they meet, agree, and end together."""
