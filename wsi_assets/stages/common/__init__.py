"""What several stages share, or one stage imports only when it runs."""
