"""The programs that run on the hosts of a slow link."""
