"""Files as callers and nodes both handle them."""
