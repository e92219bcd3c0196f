"""The shapes of requests and replies, and their translation from and to the model."""
