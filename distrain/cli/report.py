"""The command that writes a report."""

COMMANDS: list[object] = []
