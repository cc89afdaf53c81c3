"""Where the user's code runs. `pipeline.Workers` is the protocol, which three classes follow.

`inline` runs it on the consumer's thread, `threads` on one thread or several, and `processes` in
worker processes.
"""
