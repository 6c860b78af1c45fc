"""The exceptions that Expertly raises."""


class Error(Exception):
    """Something the caller can fix. The message names the thing and its value."""

    __module__ = "expertly"


class DeviceError(Error):
    """A GPU, its driver or another rank has failed. The model must be loaded again."""

    __module__ = "expertly"
