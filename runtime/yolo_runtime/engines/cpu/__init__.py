"""The CPU providers, and the stages around the network that they share."""
