"""What agents, controllers and clients say to each other, and the link that carries it."""
