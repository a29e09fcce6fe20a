"""Other ways of getting boxes from the same network, each at its best settings."""
