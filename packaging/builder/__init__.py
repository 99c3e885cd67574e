"""Builds the files of a release. See docs/releases.md."""
