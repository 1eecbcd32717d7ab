"""A dataset whose samples move between the ranks every epoch, in the background."""
