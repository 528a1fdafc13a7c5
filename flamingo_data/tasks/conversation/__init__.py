"""Captioning, VQA and multi-turn chats, as LLaVA and NeVA train on them."""

from flamingo_data.tasks.conversation.task import ConversationTask, make_conversation_task

__all__ = ["ConversationTask", "make_conversation_task"]
