"""What the formats share: their interface, text in byte ranges, and exact numbers."""
