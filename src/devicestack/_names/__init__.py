"""How people name devices. Pure values: nothing here touches hardware."""
