"""Scores responses, by the user's function or a built-in one, in processes of their own."""
