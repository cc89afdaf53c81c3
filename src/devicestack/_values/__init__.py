"""Pure values and pure functions. Nothing here touches hardware."""
