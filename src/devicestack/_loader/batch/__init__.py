"""How one batch is made: read, transformed, collated and split among the devices."""
