"""How a client talks to Redis: any number of jobs and readers over a few connections."""
