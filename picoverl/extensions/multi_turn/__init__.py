"""Tools and environments, which answer the model in a conversation."""
