"""The errors that users are meant to read."""


class InputError(ValueError):
    """Bad arguments or input. The message is one line that names the cause and the fix."""


class ImageError(ValueError):
    """One image cannot be labelled. The message goes into its row, and the run goes on."""
