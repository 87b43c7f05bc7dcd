"""The `paddle-ext` command, and the subcommands that belong to no other package."""
