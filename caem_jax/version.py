"""The release's number, which the wheel takes from here."""

__version__ = "0.3.0"
