"""OpenAI's Responses API for engines that have only chats, and the responses that are stored.

It is done here and not in our own engine, so that it holds for every engine, a conversation can
change replicas, and what is stored is checked against its tenant. Nothing here does any I/O.
"""
