"""Look into the data that users pass: its trees, and where its arrays live."""
