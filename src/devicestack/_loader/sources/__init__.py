"""How samples are read: from arrays, tables, datasets and iterables."""
