"""`python -m paddle_ext` is the `paddle-ext` command."""

from paddle_ext._commands import cli

if __name__ == "__main__":
    cli.main()
