"""Reading the settings, a user's own code, jobs and sweeps: all that knows Hydra."""
