"""The commands that measure a program or a machine."""
