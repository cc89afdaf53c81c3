"""How batches reach the consumer: in order, through pinned memory, on their devices."""
