"""Take scopes along to other threads."""
