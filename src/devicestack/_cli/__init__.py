"""The command line, `python -m devicestack`."""
