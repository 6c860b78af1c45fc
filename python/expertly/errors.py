"""The one exception that Expertly raises."""


class Error(Exception):
    """Something the caller can fix. The message names the thing and its value."""

    __module__ = "expertly"
