"""A private Redis and worker, for a command or a script that is given no Redis."""
