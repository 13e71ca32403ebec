"""`lapilli serve`: models behind the protocols of OpenAI and Anthropic. Nothing here is public."""
