"""Builds the bundle, the packages and the sysext image. See docs/packaging.md."""
