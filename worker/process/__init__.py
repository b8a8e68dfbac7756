"""The engine process: both ends of its pipe, and the supervisor that restarts it."""
