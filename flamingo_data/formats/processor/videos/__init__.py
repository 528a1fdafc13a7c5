"""Videos in chats: which frames a processor's model sees, how large, and as which tokens."""
