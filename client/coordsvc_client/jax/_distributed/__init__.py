"""Starting and stopping `jax.distributed`."""
