"""`lapilli serve`: models behind OpenAI's protocol. No name in here is public."""
