"""Chats, questions and captions as turns. `layouts.py` lists the ways in which records hold them."""
