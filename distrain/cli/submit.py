"""The command that sends work to a cluster."""

COMMANDS: list[object] = []
