"""What hardware there is, and which part of it is this process's."""
