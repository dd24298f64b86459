"""The commands, in a file for each job. ``kmedist.cli.running`` adds what they all share."""
