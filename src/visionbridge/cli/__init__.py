"""The commands. Each imports the rest of the package only when it runs, so that `--help` is quick."""
