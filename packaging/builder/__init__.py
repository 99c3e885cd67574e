"""Builds the files of a release. See docs/reference/releases.md."""
