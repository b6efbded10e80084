"""The `picoverl` command and its subcommands."""
