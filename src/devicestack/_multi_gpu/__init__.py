"""One job on several devices at once: split its data, run it on each, and gather the results."""
