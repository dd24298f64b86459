"""A file for each command. ``kmedist.cli.command`` adds what they all share."""
