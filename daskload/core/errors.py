"""The errors that daskload raises. Each message names the place, the cause and the cure."""


class DaskloadError(Exception):
    """The base of every error that daskload raises about data or storage."""


class InputError(DaskloadError, ValueError):
    """A source cannot be read as it stands."""


class DatasetError(DaskloadError):
    """A stored dataset is missing, damaged or in the way."""


class CorruptDatasetError(DatasetError):
    """A dataset's file is damaged, cut short, or no longer the one that was opened."""
