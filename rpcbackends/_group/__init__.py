"""The members of a group, and the messages between them."""
