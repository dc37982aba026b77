"""Section 5: the optimizer, the jitted step and the loop around it."""
