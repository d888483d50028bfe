"""Builds, checks and publishes variants. Nothing in here is shipped in one."""
