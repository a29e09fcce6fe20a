"""The one error type that every package raises for input it refuses."""


class YoloError(Exception):
    """A refusal. The message names the place, the cause and the way forward."""
