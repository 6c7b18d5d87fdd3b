"""The process around a client: schedulers, signals, forks, and the probe of chaos tests."""
