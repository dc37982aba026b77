"""Section 6: scores, and the published figures that they may be set beside."""
