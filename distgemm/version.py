"""The version, apart so that reading it imports nothing."""

VERSION = "0.5.0"
