"""Models in use: their versions, the inboxes that they score, and the record of those scores."""
