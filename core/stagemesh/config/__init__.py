"""Settings: each declared once, and read from flags, the environment and the config file."""
