"""Other people's runs, and what they say of the post's claims. No verdict of ours reads this."""
